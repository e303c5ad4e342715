"""Further models for options.py, each with a batch size."""

from functools import partial

import peft
import transformers
from torch import nn

from tests.predict.reruns import (
    Job,
    bert,
    classifier,
    encoder,
    llama,
    mixtral,
    of_transformers,
    tokens_of,
    under_autocast,
)

SMALL = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
GROUPED = {**SMALL, "intermediate_size": 384, "num_key_value_heads": 2, "head_dim": 32}


def _language_model(config, body):
    model = transformers.AutoModelForCausalLM.from_config(config)
    body = model.get_submodule(body)
    return of_transformers(model, body, body.layers, model.lm_head)


def qwen():
    return _language_model(transformers.Qwen3Config(vocab_size=1024, **GROUPED), "model")


def gemma():
    return _language_model(transformers.Gemma2Config(vocab_size=3000, **GROUPED), "model")


def opt():
    config = transformers.OPTConfig(vocab_size=1024, ffn_dim=512, word_embed_proj_dim=128, **SMALL)
    return _language_model(config, "model.decoder")


def t5():
    sizes = {"d_model": 96, "d_kv": 24, "d_ff": 256, "num_layers": 3, "num_heads": 4}
    config = transformers.T5Config(vocab_size=900, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).train()

    def features(tokens):
        return model.decoder(tokens, encoder_hidden_states=model.encoder(tokens)[0])[0].flatten(
            0, 1
        )

    def loss(tokens, labels):
        return model(input_ids=tokens, labels=labels).loss

    blocks = [*model.encoder.block, *model.decoder.block]
    return Job(model, blocks, model.lm_head, features, tokens_of(900, 64), 900, loss)


def vit():
    config = transformers.ViTConfig(intermediate_size=384, image_size=64, patch_size=8, **SMALL)
    config.num_labels = 10
    model = transformers.ViTForImageClassification(config).train()
    blocks = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    job = classifier(model, blocks, (3, 64, 64))
    job.whole_loss = lambda images, labels: model(pixel_values=images, labels=labels).loss
    return job


def with_dropout():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model = nn.Sequential(encoder, nn.Flatten(), nn.Linear(64 * 128, 10))
    return classifier(model, encoder.layers, (64, 128))


def lora():
    job = llama()
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj", "v_proj"]), job.model)
    return job


def olmo2():
    return _language_model(transformers.Olmo2Config(vocab_size=1200, **GROUPED), "model")


def bloom():
    config = transformers.BloomConfig(vocab_size=1200, hidden_size=128, n_layer=4, n_head=4)
    model = transformers.BloomForCausalLM(config)
    return of_transformers(model, model.transformer, model.transformer.h, model.lm_head)


MORE = {build.__name__: (build, 6) for build in (qwen, gemma, opt, t5, lora, mixtral, olmo2, bloom)}
MORE |= {build.__name__: (build, 16) for build in (vit, with_dropout)}
MORE |= {
    f"{build.__name__} under autocast": (partial(under_autocast, build), 6)
    for build in (llama, bert, encoder)
}
