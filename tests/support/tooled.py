"""Tiny models with the real chat templates that TRL ships, and a vocabulary that keeps their prompts short."""

import json
import re
from importlib.metadata import distribution

from support.tiny import save_tiny
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def save_tooled(folder, records, template="qwen2_5", seed=0):
    """`records` have `messages` and `tools`. Only their words and the template's become tokens."""
    template = real_template(template)
    backend, specials = Tokenizer(BPE()), sorted({"<|im_end|>", *re.findall(r"<\|\w+\|>", template)})
    words = pre_tokenizers.Split(Regex(r"\w+|\W+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    blank = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    records = json.loads(json.dumps(records), object_hook=parsed_arguments)
    texts = [blank.apply_chat_template(r["messages"], r["tools"], tokenize=False) for r in records]
    pieces = [piece for text in texts for piece in re.split("|".join(map(re.escape, specials)), text)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=800, special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(pieces, trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_start|>", chat_template=template
    )
    return save_tiny(folder, seed=seed, tokenizer=tokenizer)


def parsed_arguments(value):
    if isinstance(value.get("arguments"), str):
        return value | {"arguments": json.loads(value["arguments"])}
    return value
