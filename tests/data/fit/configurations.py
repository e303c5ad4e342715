"""Small training runs on the CPU, each by its name. `--record FOLDER` really records them all."""

import gc
import sys
from functools import partial

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.optim import SGD, Adafactor, Adam, AdamW, RMSprop
from torch.utils.checkpoint import checkpoint_sequential

SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 600}
SIZES["num_attention_heads"] = 4


def train(model, loss, optimizer=AdamW, passes=1, clip=False):
    optimizer = optimizer(model.parameters())
    for _ in range(2):
        for _ in range(passes):
            loss(model).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def mlp():
    layers = ((nn.Linear(256, 256), nn.GELU(), nn.Dropout()) for _ in range(3))
    return nn.Sequential(*(nn.Sequential(*layer) for layer in layers))


def regression(model, rows=1200, dtype=None):
    inputs = torch.randn(rows, 256, dtype=dtype)
    return functional.mse_loss(model(inputs), inputs)


def under_autocast(model):
    with torch.autocast("cpu"):
        return regression(model, rows=16)


def recomputed(model):
    return checkpoint_sequential(model, 3, torch.randn(1200, 256), use_reentrant=False).sum()


def penalised(model):
    inputs = torch.randn(600, 256, requires_grad=True)
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return slope.norm(dim=1).square().mean()


def convolutional(memory_format):
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Conv2d(32, 32, 3), nn.GroupNorm(4, 32), nn.Upsample(40))
    images = torch.randn(8, 3, 40, 40).contiguous(memory_format=memory_format)
    train(model.to(memory_format=memory_format), lambda net: net(images).abs().mean(), RMSprop)


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(96, 4, 256, batch_first=True), 2)
    train(model, lambda net: net(torch.randn(4, 64, 96)).mean())


def recurrent(kind, packed=False):
    def loss(net):
        rows = torch.randn(12, 24, 40)
        if packed:
            return net(pack_padded_sequence(rows, [12] * 4 + [5] * 20))[0].data.mean()
        return net(rows)[0].mean()

    train(kind(40, 64, 2, bidirectional=True, dropout=0.1), loss)


def llama(**more):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **more))


def language(model, padded=False):
    tokens = torch.randint(600, (4, 64))
    mask = torch.ones_like(tokens)
    mask[0, 50:] = not padded
    return model(tokens, attention_mask=mask, labels=tokens).loss


def llama_checkpointed():
    model = llama(tie_word_embeddings=True)
    model.gradient_checkpointing_enable()
    train(model.train(), language)


def generate():
    model = llama(eos_token_id=None)
    prompts = torch.randint(600, (16, 32))
    model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=6, pad_token_id=0
    )


def gpt2():
    config = transformers.GPT2Config(vocab_size=600, n_embd=96, n_layer=2, n_head=4)
    return transformers.GPT2LMHeadModel(config)


CONFIGURATIONS = {
    "sgd": lambda: train(mlp(), regression, partial(SGD, momentum=0.9)),
    "foreach": lambda: train(mlp(), partial(regression, rows=8), partial(Adam, foreach=True)),
    "fused": lambda: train(mlp(), partial(regression, rows=8), partial(AdamW, fused=True)),
    "adafactor": lambda: train(mlp(), partial(regression, rows=8), Adafactor),
    "accumulation": lambda: train(mlp(), regression, passes=3, clip=True),
    "bfloat16": lambda: train(mlp().bfloat16(), partial(regression, rows=16, dtype=torch.bfloat16)),
    "autocast": lambda: train(mlp(), under_autocast),
    "checkpoint": lambda: train(mlp(), recomputed),
    "double_backward": lambda: train(mlp(), penalised),
    "convolution": lambda: convolutional(torch.contiguous_format),
    "channels_last": lambda: convolutional(torch.channels_last),
    "encoder": encoder,
    "lstm": lambda: recurrent(nn.LSTM),
    "packed_gru": lambda: recurrent(nn.GRU, packed=True),
    "llama": lambda: train(llama(num_key_value_heads=2), language),
    "llama_eager": lambda: train(llama(attn_implementation="eager"), language),
    "llama_checkpointed": llama_checkpointed,
    "lora": lambda: train(get_peft_model(llama(), LoraConfig(lora_dropout=0.1)), language),
    "gpt2_padded": lambda: train(gpt2(), partial(language, padded=True)),
    "generate": generate,
}

if sys.argv[1] == "--record":
    import streamprof

    gc.freeze()  # or each recording would search the libraries for older tensors
    for name, configuration in CONFIGURATIONS.items():
        gc.collect()
        with streamprof.record(f"{sys.argv[2]}/{name}.jsonl"):
            configuration()
else:
    CONFIGURATIONS[sys.argv[1]]()
