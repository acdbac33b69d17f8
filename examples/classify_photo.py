"""Lower pretrained ResNet-50, save it, and classify a photograph from the saved file.

    python examples/classify_photo.py [PHOTOGRAPH]

Without an argument, the photograph is the cat that comes with scikit-image.
"""

import argparse
import sys
import timeit
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageOps

import offramp

# transformers imports torchao if it is installed, which prints warnings. Nothing here needs it.
sys.modules["torchao"] = None
import transformers  # noqa: E402

transformers.logging.disable_progress_bar()


def prepare(photo: Image.Image) -> np.ndarray:
    """A 224 x 224 centre crop, normalized as in the model's training."""
    square = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (256, 256))
    pixels = np.asarray(ImageOps.crop(square, 16)) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")


def milliseconds(call) -> float:
    return 1000 * min(timeit.repeat(call, number=1, repeat=15))


parser = argparse.ArgumentParser(description="Classify a photograph with a lowered ResNet-50.")
parser.add_argument("photo", nargs="?", type=Path)
parser.add_argument("-o", "--output", type=Path, default=Path("build/resnet50.offramp"))
arguments = parser.parse_args()
try:
    photo = Image.open(arguments.photo) if arguments.photo else Image.fromarray(skimage.data.cat())
    pixels = prepare(photo)
except OSError as error:
    parser.error(str(error))

model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
tensor = torch.from_numpy(pixels)

arguments.output.parent.mkdir(parents=True, exist_ok=True)
offramp.lower(model, (tensor,), backends=["xnnpack"]).save(arguments.output)

threads = torch.get_num_threads()
program = offramp.load(arguments.output, threads=threads)
print(program.plan)

logits = torch.from_numpy(program(pixels).logits)
print(f"\nFrom {arguments.output}:")
for chance, label in zip(*logits[0].softmax(0).topk(3), strict=True):
    print(f"  {chance:6.1%}  {model.config.id2label[int(label)]}")

ours = milliseconds(lambda: program(pixels))
with torch.no_grad():
    expected = model(tensor).logits
    eager = milliseconds(lambda: model(tensor))
difference = (logits - expected).abs().max() / expected.abs().max()
print(f"\nLargest difference from eager: {difference:.1e} of its largest output")
print(f"On {threads} thread(s): Offramp {ours:.1f} ms, eager {eager:.1f} ms ({eager / ours:.1f}x)")
