"""Trains an eight-layer transformer that is so narrow that its log is all there is to it."""

import sys

import torch
from torch import nn

WORDS, WIDTH = 100, 32

torch.set_num_threads(1)
torch.manual_seed(0)
block = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=2 * WIDTH, batch_first=True)
blocks = nn.TransformerEncoder(block, num_layers=8, enable_nested_tensor=False)
model = nn.Sequential(nn.Embedding(WORDS, WIDTH), blocks, nn.Linear(WIDTH, WORDS))
adam = torch.optim.AdamW(model.parameters())
criterion = nn.CrossEntropyLoss()

for _ in range(int(sys.argv[1])):
    text = torch.randint(WORDS, (4, 16))
    criterion(model(text).view(-1, WORDS), text.view(-1)).backward()
    adam.step()
    adam.zero_grad()
