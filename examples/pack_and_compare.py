"""Pack a model from Python and compare it with the original.

python examples/pack_and_compare.py SOURCE OUTPUT
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import semiopen

source, output = sys.argv[1:]

result = semiopen.pack(source, output, epsilon=0.05)
print(f"Sealed {result.layers} of {result.manifest.total_layers} layers in {result.output}")
print(f"Signature and files verify: {semiopen.verify(result.output).ok}")

inputs = AutoTokenizer.from_pretrained(output)("The sky is blue because", return_tensors="pt")
stitched = semiopen.SemiOpenModel.from_pretrained(output, dtype=torch.float32)
original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
with torch.no_grad():
    gap = (stitched(**inputs).logits - original(**inputs).logits).abs().max().item()
print(f"Largest difference between the two models' logits: {gap:.1e}")
sys.exit(0 if gap <= 1e-4 else 1)
