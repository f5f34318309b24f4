"""Quantises a language model, and reports its loss on a text beside the float model's.

pip install '.[torch]' transformers
python samples/torch/language_model.py --recipes row block int4-weights
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8_iree.torch

TEXT = """A lighthouse keeper's day began before the lamp went out. At dawn he climbed the stairs,
drew the curtains to protect the lens from the sun, and cleaned the soot from every prism. Then he
trimmed the wick, filled the oil, and wrote the weather in the log. Supplies came by boat once a
month, if the sea allowed it, so the family kept hens and grew potatoes behind a wall that sheltered
them from the wind. In fog the work was harder. The bell had to be wound every two hours, day and
night, and nobody slept until the air cleared. Electricity changed all of this. By the end of the
twentieth century almost every light was automatic, and the keepers had moved ashore. Many of their
houses are now museums, where visitors can climb the same stairs and look out over the same sea."""


@torch.no_grad()
def loss(model, tokens):
    return model(tokens, labels=tokens).loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--recipes", nargs="+", default=["row"])
    parser.add_argument("--text", type=Path, help="a file, of which the first 1024 tokens are used")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
    text = arguments.text.read_text() if arguments.text else " ".join(TEXT.split())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :1024].to(device)

    print(f"{arguments.model} on {device}: loss over {tokens.numel()} tokens")
    print(f"{'bfloat16':<14}{loss(model, tokens):.4f}")
    for recipe in arguments.recipes:
        quantized = fp8_iree.torch.quantize_model(copy.deepcopy(model), recipe, skip="lm_head")
        fp8_iree.torch.compile_ahead(quantized)
        print(f"{recipe:<14}{loss(quantized, tokens):.4f}", flush=True)


if __name__ == "__main__":
    main()
