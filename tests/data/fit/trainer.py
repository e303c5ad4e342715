"""A Llama under `Trainer`. The defaults are small; `--size 7b` is the real thing."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--size", default="small")
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--length", type=int, default=512)
parser.add_argument("--output", default="trainer-output")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--set", default="{}", help="more TrainingArguments, as a dict")
arguments = parser.parse_args()

small = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 3, "vocab_size": 2000}
heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
model = LlamaForCausalLM(LlamaConfig(**({**small, **heads} if arguments.size == "small" else {})))
if arguments.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=8, lora_dropout=0.05, task_type="CAUSAL_LM"))


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        tokens = torch.randint(2000, (arguments.length,))
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


settings = TrainingArguments(
    arguments.output,
    per_device_train_batch_size=arguments.batch,
    logging_steps=1,
    save_steps=1,
    save_total_limit=1,
    dataloader_num_workers=2,
    **eval(arguments.set),
)
Trainer(model, settings, train_dataset=Texts()).train()
