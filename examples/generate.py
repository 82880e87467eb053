"""Ask a package one question: python examples/generate.py PACKAGE [QUESTION]"""

import sys

from transformers import AutoTokenizer

from semiopen import SemiOpenModel

package = sys.argv[1]
question = sys.argv[2] if len(sys.argv) > 2 else "What is the capital of France?"

model = SemiOpenModel.from_pretrained(package)
tokenizer = AutoTokenizer.from_pretrained(package)

inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
)
output = model.generate(**inputs, max_new_tokens=60, do_sample=False)
answer = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
print(f"Q: {question}\nA: {answer}")
