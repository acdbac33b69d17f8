"""Lower pretrained DistilGPT2 for any length of text, save it, and continue a prompt from the file.

    python examples/continue_text.py ["PROMPT"]

There is no cache of keys and values: each step reads the whole text again.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import offramp

NAME = "distilbert/distilgpt2"
LONGEST = 512


class NextToken(torch.nn.Module):
    """The scores of the token that follows `tokens`."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(NAME)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False, logits_to_keep=1).logits


def continue_greedily(scores, prompt: list[int], count: int) -> tuple[list[int], float]:
    """The longer text, and the tokens made in a second."""
    tokens = list(prompt)
    scores(np.array([tokens]))  # the first call prepares the weights
    start = time.perf_counter()
    for _ in range(count):
        tokens.append(int(scores(np.array([tokens])).argmax()))
    return tokens, count / (time.perf_counter() - start)


parser = argparse.ArgumentParser(description="Continue a text with a lowered DistilGPT2.")
parser.add_argument("prompt", nargs="?", default="The best way to see the mountains is")
parser.add_argument("-n", "--tokens", type=int, default=20, help="how many tokens to add")
parser.add_argument("-o", "--output", type=Path, default=Path("build/distilgpt2.offramp"))
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer.encode(arguments.prompt)
if len(prompt) < 2 or arguments.tokens < 1 or len(prompt) + arguments.tokens > LONGEST:
    parser.error(f"give a prompt of 2 tokens or more, and add at least 1, up to {LONGEST} in all")

model = NextToken().eval()
shapes = {"tokens": {1: torch.export.Dim("length", min=2, max=LONGEST)}}
arguments.output.parent.mkdir(parents=True, exist_ok=True)
offramp.lower(model, (torch.tensor([prompt]),), dynamic_shapes=shapes, backends=["xnnpack"]).save(
    arguments.output
)

program = offramp.load(arguments.output, threads=torch.get_num_threads())
print(program.plan)

tokens, ours = continue_greedily(program, prompt, arguments.tokens)
print(f"\nFrom {arguments.output}:\n  {tokenizer.decode(tokens)}")

with torch.no_grad():
    expected, eager = continue_greedily(
        lambda array: model(torch.from_numpy(array)), prompt, arguments.tokens
    )
print(f"\nThe same tokens as eager: {'yes' if tokens == expected else 'no'}")
print(f"Tokens a second: Offramp {ours:.1f}, eager {eager:.1f} ({ours / eager:.1f}x)")
