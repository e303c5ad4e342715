"""A server keeps the keys and values of every request that it has answered.

Right answer: a leak of 2 layers * 2 tensors * 32 positions * 64 * 4 = 32,768 bytes a request.
With --beams it keeps what generate returns after a beam search, whose cache is never read again.
With --scores it only asks generate for the scores of one answer, which is no leak.
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

config = GPT2Config(vocab_size=500, n_embd=64, n_layer=2, n_head=4, eos_token_id=None)
model = GPT2LMHeadModel(config).eval()
sessions = {}


@torch.no_grad()
def answer(user):
    output = model(torch.randint(500, (1, 32)), use_cache=True)
    sessions[user] = output.past_key_values


if "--scores" in sys.argv:
    wishes = {"output_scores": True, "return_dict_in_generate": True, "pad_token_id": 0}
    result = model.generate(torch.randint(1, 500, (4, 8)), max_new_tokens=40, **wishes)
elif "--beams" in sys.argv:
    wishes = {"num_beams": 2, "return_dict_in_generate": True, "pad_token_id": 0}
    for user in range(10):
        prompt = torch.randint(1, 500, (1, 29 + user % 3))
        sessions[user] = model.generate(prompt, max_new_tokens=3, **wishes)
else:
    for user in range(20):
        answer(user)
