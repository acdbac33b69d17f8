"""Real inputs for the reference models: some to calibrate on, and others to judge by.

No photograph or paragraph is in both. The speech is `text.txt`, read by the program espeak-ng.
"""

import io
import re
import subprocess
import wave
from pathlib import Path

import numpy as np
import skimage.data
import sklearn.datasets
import transformers
from PIL import Image
from scipy.signal import resample_poly

Inputs = tuple[np.ndarray, ...]

PARAGRAPHS = Path(__file__).with_name("text.txt").read_text().strip().split("\n\n")
TOKENIZERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
# The left, top and side of a square, as shares of the room that there is for each.
CROPS = [(0.5, 0.5, 1.0), (0.0, 0.0, 0.7), (1.0, 1.0, 0.7), (0.5, 0.5, 0.5)]


def calibration_and_unseen(model: str) -> tuple[list[Inputs], list[Inputs]]:
    seen, unseen = PARAGRAPHS[:4], PARAGRAPHS[4:]
    if model == "minilm":
        return _sentences(model, seen), _sentences(model, unseen)
    if model in TOKENIZERS:
        return _passages(model, seen), _passages(model, unseen)
    if model == "whisper_tiny_enc":
        return _speech(seen, "en-us"), _speech(unseen[:6], "en-gb+f3")
    data = skimage.data
    temple, flower = sklearn.datasets.load_sample_images().images
    return (
        _crops([data.astronaut(), temple, data.coffee(), data.grass()], CROPS[:3]),
        _crops([data.cat(), flower, data.rocket(), data.camera(), data.coins()], CROPS),
    )


def many_unseen_crops() -> list[Inputs]:
    """25 seeded crops of each of eight photographs that calibration does not see."""
    data, random = skimage.data, np.random.default_rng(0)
    crops = [(*random.random(2), random.uniform(0.5, 1)) for _ in range(25)]
    flower, motorcycle = (
        sklearn.datasets.load_sample_images().images[1],
        data.stereo_motorcycle()[0],
    )
    photographs = [data.cat(), flower, data.rocket(), data.camera(), data.coins(), motorcycle]
    return _crops([*photographs, data.brick(), data.clock()], crops)


def _crops(photographs: list[np.ndarray], crops: list[tuple[float, float, float]]) -> list[Inputs]:
    def crop(photo: Image.Image, across: float, down: float, share: float) -> Inputs:
        side = share * min(photo.size)
        left, top = across * (photo.width - side), down * (photo.height - side)
        square = photo.resize((224, 224), box=(left, top, left + side, top + side))
        pixels = (np.asarray(square) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return (pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C"),)

    photos = [Image.fromarray(photograph).convert("RGB") for photograph in photographs]
    return [crop(photo, *where) for photo in photos for where in crops]


def _sentences(model: str, paragraphs: list[str]) -> list[Inputs]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZERS[model])
    sentences = re.split(r"(?<=[.?]) ", " ".join(paragraphs))
    encoded = tokenizer(sentences, padding="max_length", max_length=128, return_tensors="np")
    return list(zip(encoded.input_ids[:, None], encoded.attention_mask[:, None], strict=True))


def _passages(model: str, paragraphs: list[str]) -> list[Inputs]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZERS[model])
    tokens = np.array([tokenizer.encode("\n\n".join(paragraphs))])
    return [(tokens[:, end - 64 : end],) for end in range(64, tokens.size + 1, 64)]


def _speech(paragraphs: list[str], voice: str) -> list[Inputs]:
    features = transformers.WhisperFeatureExtractor()

    def spoken(text: str) -> Inputs:
        command = ["espeak-ng", "--stdout", "-v", voice]
        file = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
        with wave.open(io.BytesIO(file)) as reader:
            sound = np.frombuffer(reader.readframes(reader.getnframes()), np.int16)
            sound = resample_poly(sound / 2**15, 16000, reader.getframerate())
        return (features(sound, sampling_rate=16000, return_tensors="np").input_features,)

    return [spoken(" ".join(paragraphs[at : at + 2])) for at in range(0, len(paragraphs), 2)]
