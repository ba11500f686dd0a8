"""Networks as both of PyTorch's exporters write them, at sizes other than the example's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import model_of
from onnx_helpers import assert_near, export, ops_of
from torch import nn

import tailfuse

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


def check_export(network, shapes, path, *, dynamo, opset=None):
    """The axes on which the shapes differ are symbolic."""
    model = model_of(lambda self, x: self.network(x), network=network).eval()
    axes = [axis for axis, extents in enumerate(zip(*shapes, strict=True)) if len({*extents}) > 1]
    export(model, torch.randn(shapes[0]), path, dynamo=dynamo, axes=axes, opset=opset)
    program, exact = tailfuse.load(path), copy.deepcopy(model).double()
    for shape in shapes:
        x = torch.randn(shape)
        with torch.no_grad():
            expected = exact(x.double()).numpy()
        assert expected.std() > 0.005, "the tolerance would hide a wrong result"
        assert_near(program(x), expected, str(shape))


def mixed():
    def forward(self, x):
        x = F.mish(self.norm(self.conv(F.pad(x, (1, 2, 2, 1), mode="reflect"))))
        gate, value = x.chunk(2, 1)
        x = torch.cat([F.gelu(gate) * value, F.silu(value)], 1)
        x = F.interpolate(F.pixel_shuffle(x, 2), size=(x.shape[2] + 3, x.shape[3] * 3))
        x = F.interpolate(x[:, :, 1:, ::2], scale_factor=2, mode="bilinear")
        x = self.last(self.layer_norm(x.flatten(2).transpose(1, 2)))
        return x.view(x.size(0), -1, 3).mean(2, keepdim=True).squeeze(2)

    parts = {"conv": nn.Conv2d(3, 16, 3), "norm": nn.GroupNorm(4, 16), "last": nn.Linear(4, 6)}
    return model_of(forward, layer_norm=nn.LayerNorm(4), **parts)


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 17), (False, 20), (True, None)])
def test_shape_arithmetic_and_spelled_out_ops(dynamo, opset, tmp_path):
    path = tmp_path / "net.onnx"
    check_export(mixed(), [(2, 3, 8, 6), (1, 3, 5, 9)], path, dynamo=dynamo, opset=opset)
    dims = tailfuse._program.read(path).inputs[0].dims
    ops = ops_of(path, **{dims[2]: 8, dims[3]: 6})
    assert [ops[op] for op in ("group_norm", "layer_norm", "mish", "gelu", "silu")] == [1] * 5
    assert not {"instance_norm", "sigmoid", "softplus", "sqrt"} & set(ops)


def timm_network(name):
    import timm

    network = timm.create_model(name, num_classes=10)
    for norm in (m for m in network.modules() if isinstance(m, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1)
    return network, [(2, 3, 64, 64), (1, 3, 96, 64)]


def monai_networks():
    with pytest.MonkeyPatch.context() as patch:  # MONAI still uses it, and PyTorch has dropped it.
        patch.setattr(torch.jit, "interface", lambda cls: cls, raising=False)
        from monai.networks import nets
    return nets


def unet():
    network = monai_networks().UNet(3, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=2)
    return network, [(2, 1, 16, 16, 16), (1, 1, 8, 24, 16)]


def vnet():
    return monai_networks().VNet(3, 1, 2), [(2, 1, 32, 16, 16), (1, 1, 48, 16, 16)]


def hifigan():
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    network = SpeechT5HifiGan(SpeechT5HifiGanConfig(upsample_initial_channel=32))
    for conv in (m for m in network.modules() if isinstance(m, nn.Conv1d | nn.ConvTranspose1d)):
        conv.reset_parameters()
    return network, [(2, 6, 80), (1, 9, 80)]


def vae_decoder():
    from diffusers.models.autoencoders.vae import Decoder

    blocks = {"up_block_types": ["UpDecoderBlock2D"] * 2, "block_out_channels": [16, 32]}
    return Decoder(4, 3, norm_num_groups=8, **blocks), [(2, 4, 6, 6), (1, 4, 5, 8)]


def dcgan():
    def up(*channels, **steps):
        conv = nn.ConvTranspose2d(*channels, 4, **steps, bias=False)
        return conv, nn.BatchNorm2d(channels[1]), nn.ReLU()

    last = nn.ConvTranspose2d(8, 3, 4, 2, 1)
    network = nn.Sequential(*up(20, 16), *up(16, 8, stride=2, padding=1), last, nn.Tanh())
    return network, [(2, 20, 1, 1), (5, 20, 1, 1)]


def upscaler():
    def forward(self, x):
        y = self.prelu(self.first(x))
        y = y + 0.2 * self.dense(torch.cat([y, F.leaky_relu(self.grow(y), 0.2)], 1))
        y = F.pixel_shuffle(self.last(y), 2)
        return y + F.interpolate(x, scale_factor=2, mode="bicubic")

    channels = {"first": (3, 8), "grow": (8, 4), "dense": (12, 8), "last": (8, 12)}
    convs = {name: nn.Conv2d(*pair, 3, padding=1) for name, pair in channels.items()}
    return model_of(forward, prelu=nn.PReLU(8), **convs), [(2, 3, 8, 8), (1, 3, 11, 7)]


NETWORKS = {
    "resnet18": lambda: timm_network("resnet18"),
    "mobilenetv3": lambda: timm_network("mobilenetv3_small_050"),
    **{make.__name__: make for make in (unet, vnet, hifigan, vae_decoder, dcgan, upscaler)},
}


@pytest.mark.parametrize("batch_first", [False, True])
def test_lstm_of_two_layers_and_directions(batch_first, tmp_path):
    lstm = nn.LSTM(5, 18, 2, batch_first=batch_first, bidirectional=True).eval()
    x = torch.randn(7, 3, 5)
    torch.onnx.export(lstm, (x,), tmp_path / "lstm.onnx", dynamo=False)
    y, (hidden, cell) = lstm(x)
    for got, expected in zip(
        tailfuse.load(tmp_path / "lstm.onnx")(x), (y, hidden, cell), strict=True
    ):
        assert_near(got, expected.detach().numpy())


@pytest.mark.long
@EXPORTERS
@pytest.mark.parametrize("name", NETWORKS)
def test_network(name, dynamo, tmp_path):
    check_export(*NETWORKS[name](), tmp_path / "net.onnx", dynamo=dynamo)
