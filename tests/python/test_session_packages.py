"""Published packages give the same answers when only their session class is changed."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from onnx_helpers import assert_near

import tailfuse

pytestmark = pytest.mark.long

LINES = ["Invoice number 20481", "The quick brown fox jumps over the lazy dog", "Total: 73.50 EUR"]
RATE = 16000


def picture():
    """Its last line is upside down, for the direction classifier."""
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("RGB", (900, 300), "white")
    for row, line in enumerate(LINES):
        strip = Image.new("RGB", (900, 100), "white")
        ImageDraw.Draw(strip).text((30, 30), line, "black", ImageFont.load_default(36))
        page.paste(strip.rotate(180 if line == LINES[-1] else 0), (0, 100 * row))
    return np.array(page)


def test_rapidocr(monkeypatch):
    rapidocr = pytest.importorskip("rapidocr")
    from rapidocr.inference_engine.onnxruntime import main

    models = Path(rapidocr.__file__).parent / "models"  # Named, so that it downloads none.
    paths = {
        f"{task}.model_path": str(next(models.glob(f"*_{task.lower()}_*.onnx")))
        for task in ("Det", "Cls", "Rec")
    }
    expected = rapidocr.RapidOCR(params=paths)(picture())
    monkeypatch.setattr(main, "InferenceSession", tailfuse.InferenceSession)
    engine = rapidocr.RapidOCR(params=paths)
    got = engine(picture())
    for part in (engine.text_det, engine.text_cls, engine.text_rec):
        assert isinstance(part.session.session, tailfuse.InferenceSession)
    assert list(got.txts) == list(expected.txts) == LINES
    np.testing.assert_array_equal(got.boxes, expected.boxes)
    assert_near(np.float32(got.scores), expected.scores)


def babble(seconds):
    """A voice's harmonics under formants that glide from vowel to vowel."""
    time = np.arange(int(seconds * RATE)) / RATE
    vowels = np.array([[730, 1090, 2440], [270, 2290, 3010], [570, 840, 2410], [530, 1840, 2480]])
    marks = np.arange(0, seconds + 0.2, 0.2)
    formants = [np.interp(time, marks, np.resize(each, len(marks))) for each in vowels.T]
    pitch = 130 + 25 * np.sin(2 * np.pi * 1.3 * time) - 15 * time
    phase, sound = 2 * np.pi * np.cumsum(pitch) / RATE, np.zeros_like(time)
    for k in range(1, 40):
        sound += (
            np.sin(k * phase) / k * sum(1 / (1 + ((k * pitch - f) / 80) ** 2) for f in formants)
        )
    return 0.5 * sound * np.abs(np.sin(np.pi * time / 0.25)) / np.abs(sound).max()


@pytest.fixture
def silero():
    threads = torch.get_num_threads()  # Importing it changes them.
    yield pytest.importorskip("silero_vad")
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:This model support only")
@pytest.mark.parametrize(
    "choice", [{"onnx": True}, {"onnx": True, "opset_version": 15}, {"sequence": True}], ids=str
)
def test_silero_vad(silero, choice, monkeypatch):
    pause = np.zeros(RATE)
    audio = torch.tensor(np.concatenate([pause, babble(1.5), pause, babble(1), pause])).float()

    def listen():
        model = silero.load_silero_vad(**choice)
        if "sequence" in choice:
            stamps = silero.get_speech_timestamps_sequence(audio.numpy(), model)
            return model, stamps, model.audio_forward(audio.numpy())
        return model, silero.get_speech_timestamps(audio, model), model.audio_forward(audio, RATE)

    _, expected, expected_odds = listen()
    monkeypatch.setattr(onnxruntime, "InferenceSession", tailfuse.InferenceSession)
    model, got, odds = listen()
    assert isinstance(model.session, tailfuse.InferenceSession)
    assert got == expected
    assert len(got) == 2
    assert_near(np.asarray(odds), expected_odds)
