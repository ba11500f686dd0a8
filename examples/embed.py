"""MiniLM embeds sentences, and ranks them by their likeness to the first.

    pip install 'tailfuse[onnx]' huggingface_hub tokenizers
    python examples/embed.py "A cat sits on the mat." "Stocks fell today." "A kitten is on a rug."

The model is downloaded on the first run. Neither PyTorch nor ONNX Runtime is needed.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tailfuse

MODEL = "Xenova/all-MiniLM-L6-v2"

if len(sentences := sys.argv[1:]) < 2:
    raise SystemExit("give two or more sentences")

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.enable_padding()
program = tailfuse.load(hf_hub_download(MODEL, "onnx/model.onnx"))

encoded = tokenizer.encode_batch(sentences)
ids = np.array([each.ids for each in encoded])
mask = np.array([each.attention_mask for each in encoded])
states = program(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))

embeddings = (states * mask[..., None]).sum(axis=1)
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
for likeness, sentence in sorted(zip(embeddings @ embeddings[0], sentences, strict=True))[::-1]:
    print(f"{likeness:6.3f}  {sentence}")
