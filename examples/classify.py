"""A pretrained ResNet-50 names what a picture shows, in tailfuse and in eager PyTorch.

    pip install timm
    python examples/classify.py picture.jpg

timm downloads the weights on the first run. The exit status is 1 if the two top fives differ.
"""

import argparse

import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify a picture with a pretrained network.")
    parser.add_argument("picture")
    parser.add_argument("--model", default="resnet50.a1_in1k", help="a timm model for ImageNet-1k")
    arguments = parser.parse_args()

    model = timm.create_model(arguments.model, pretrained=True).eval()
    prepare = create_transform(**resolve_model_data_config(model))
    x = prepare(Image.open(arguments.picture).convert("RGB"))[None]

    fused = torch.compile(model, backend="tailfuse", options={"freeze": True, "strict": True})
    with torch.inference_mode():
        ours, eager = (run(x)[0].softmax(0) for run in (fused, model))

    names, best = ImageNetInfo(), ours.topk(5).indices.tolist()
    print("tailfuse    eager")
    for i in best:
        print(f"{ours[i]:8.2%} {eager[i]:8.2%}  {names.index_to_description(i)}")
    if best != eager.topk(5).indices.tolist():
        raise SystemExit("eager PyTorch has another top five")


if __name__ == "__main__":
    main()
