"""Compiles a chat model to a folder with one module, from which samples/generate.py writes text.

pip install '.[torch]' transformers
python samples/torch/compile_decoder.py smollm2 --target h100
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8_iree
import fp8_iree.torch


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--recipe", default="row")
    parser.add_argument("--length", type=int, default=1024, help="of the KV cache, in tokens")
    parser.add_argument("--target", help="default: the local GPU, or else the CPU")
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(exist_ok=True)

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    fp8_iree.torch.quantize_model(model, arguments.recipe, skip="lm_head")
    functions = fp8_iree.torch.export_decoder(model, arguments.length)
    weights = folder / "weights.safetensors"
    program = fp8_iree.compile(functions, arguments.target, save_parameters=weights)
    program.save(folder / "model.vmfb")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    chat = [{"role": "user", "content": "{question}"}]
    template = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    settings = {"template": template, "end": tokenizer.eos_token_id, "length": arguments.length}
    (folder / "chat.json").write_text(json.dumps(settings))
    print(program)


if __name__ == "__main__":
    main()
