"""Published text and speech models, which are downloaded, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import ROOT
from onnx_helpers import all_in_onnxruntime, assert_same, in_float16, rms_error

import tailfuse

pytestmark = pytest.mark.long

MINILM = "Xenova/all-MiniLM-L6-v2"
FALLBACK = {"fallback": "onnxruntime"}


def downloaded(model, name):
    return pytest.importorskip("huggingface_hub").hf_hub_download(model, name)


def sentences(batch, length):
    ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
    mask = np.arange(length) < np.linspace(length, length // 2, batch)[:, None]
    return ids, mask.astype(np.int64), np.zeros_like(ids)


def test_minilm_runs_wholly_in_the_engine(onnx_translations):
    program = tailfuse.load(path := downloaded(MINILM, "onnx/model.onnx"))
    for size in (2, 9), (3, 40), (16, 128):
        assert_same(program(*sentences(*size)), all_in_onnxruntime(path, *sentences(*size)))
    assert len(onnx_translations) == 1
    assert program.explain().count("fused attention") == 6


def test_minilm_in_float16_is_as_accurate_as_in_onnxruntime():
    path, given = downloaded(MINILM, "onnx/model.onnx"), sentences(3, 40)
    (exact,), half = all_in_onnxruntime(path, *given), in_float16(onnx.load(path))
    program, (theirs,) = tailfuse.load(half), all_in_onnxruntime(half, *given)
    assert rms_error(program(*given), exact) <= 1.25 * rms_error(theirs, exact)
    assert program.explain().count("fused attention") == 6


def test_minilm_in_int8_runs_with_the_fallback():
    """A last bit can move a value to the next integer, so single elements differ."""
    path, given = downloaded(MINILM, "onnx/model_quantized.onnx"), sentences(4, 30)
    (exact,) = all_in_onnxruntime(downloaded(MINILM, "onnx/model.onnx"), *given)
    ours, (theirs,) = (
        tailfuse.load(path, options=FALLBACK)(*given),
        all_in_onnxruntime(path, *given),
    )
    assert np.linalg.norm(ours - theirs) < np.linalg.norm(theirs - exact)


def test_piper_speaks_sentences_of_any_length(onnx_translations):
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    program = tailfuse.load(path := downloaded("rhasspy/piper-voices", name), options=FALLBACK)
    counts = []
    for length in (31, 44, 75):
        ids = np.random.default_rng(length).integers(3, 130, (1, length))
        given = ids, np.array([length]), np.float32([0, 1, 0])  # Without noise.
        assert_same(program(*given), all_in_onnxruntime(path, *given))
        counts.append(len(onnx_translations))
    assert len(set(counts)) == 1


def test_the_example_finds_the_like_sentence():
    given = ["A cat sits on the mat.", "Stocks fell today.", "A kitten is on a rug."]
    command = [sys.executable, ROOT / "examples/embed.py", *given]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    likeness, ranked = zip(*(x.split(None, 1) for x in done.stdout.splitlines()), strict=True)
    assert list(ranked) == [given[0], given[2], given[1]]
    assert float(likeness[1]) > 0.5 > 0.2 > float(likeness[2])
