"""Tiny decoder-only checkpoints with each kind of tokenizer. The sentences are model-written."""

import json

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from experiments import tiny

CONTROLS = ["<pad>", "</s>", "<unk>", "<s>", "<|end|>", "<tag>"]
TEXTS = ["a, b at noon.", "the bat sat, at a tab", "Q: a boat? b's note", "é\nnot so", "Qb"] * 5
KINDS = ("byte_level", "sentencepiece", "unigram")
TEMPLATE = (
    "{% for m in messages %}<tag>{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<tag>{% endif %}"
)


def train(kind):
    if kind == "byte_level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=290, special_tokens=CONTROLS, initial_alphabet=alphabet
        )
    else:
        pieces = {"vocab_size": 45, "special_tokens": CONTROLS}
        tokenizer = Tokenizer(
            models.Unigram() if kind == "unigram" else models.BPE(unk_token="<unk>")
        )
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Metaspace(),
            decoders.Metaspace(),
        )
        trainer = (
            trainers.UnigramTrainer(unk_token="<unk>", **pieces)
            if kind == "unigram"
            else trainers.BpeTrainer(**pieces)
        )
    trainer.show_progress = False
    tokenizer.train_from_iterator(TEXTS, trainer)
    if kind == "sentencepiece":  # As Llama 2's: a ▁ is put first, and nothing is split into words.
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 3)]
        )
    return tokenizer


def write_causal(folder, kind, template=TEMPLATE, **config):
    tokenizer = train(kind)
    sizes = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    sizes |= {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": 1}
    tiny.write_checkpoint(folder, **sizes | config)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder
