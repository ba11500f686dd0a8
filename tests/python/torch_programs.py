"""Draws PyTorch programs as source text, a line at a time, keeping the lines that eager accepts."""

import random
import re
import warnings
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

# In a line, x and y are earlier values, d and e are axes of x, and C and L are the sizes of its
# second and last axes. `weight(shape)` is a new parameter, and `buffer(shape)` a new buffer.
LAYERS = [
    "F.linear({x}, weight(6, {L}), weight(6))",
    "{x} @ weight({L}, 4)",
    "F.conv1d({x}, weight(4, {C}, 3), weight(4), padding=1)",
    "F.conv1d({x}, weight(1, {C}, 1))",
    "F.conv2d({x}, weight(4, {C}, 3, 3), weight(4), padding=1)",
    "F.conv2d({x}, weight({C}, 1, 2, 2), groups={C})",
    "F.conv3d({x}, weight(4, {C}, 1, 2, 2))",
    "F.conv_transpose1d({x}, weight({C}, 3, 2), stride=2)",
    "F.conv_transpose2d({x}, weight({C}, 3, 2, 2))",
]
FUSED = [
    *(f"F.{name}({{x}})" for name in ("relu", "gelu", "silu", "tanh", "hardswish", "logsigmoid")),
    *(f"F.{name}({{x}})" for name in ("hardshrink", "softshrink", "elu", "rrelu")),
    *(f"{{x}} {sign} {{y}}" for sign in "+-*"),
    *("{x} * weight({L})", "1 - {x}.abs()", "{x}.clamp(-0.5, 0.7)", "torch.maximum({x}, {y})"),
    *("{x}.clone()", "{x}.contiguous()", "{x}.contiguous(memory_format=torch.channels_last)"),
    *("{x}.softmax({d})", "{x}.mean({d}, keepdim=True)", "{x}.amax({d})", "{x}.max({d}).values"),
    *("{x} - {x}.amin({d}, keepdim=True)", "{x}.logsumexp({d})", "F.glu({x}, {d})"),
    "F.batch_norm({x}, buffer({C}), buffer({C}), weight({C}), weight({C}), training=True)",
    "F.batch_norm({x}, buffer({C}), buffer({C}), weight({C}), weight({C}))",
    *("F.group_norm({x}, 1, weight({C}), weight({C}))", "F.group_norm({x}, 2)"),
    *("F.instance_norm({x})", "F.layer_norm({x}, [{L}], weight({L}))", "F.rms_norm({x}, [{L}])"),
    *(f"F.{kind}_pool{rank}d({{x}}, 2)" for kind in ("max", "avg") for rank in (1, 2, 3)),
    *(f"F.adaptive_{kind}_pool{rank}d({{x}}, 2)" for kind in ("max", "avg") for rank in (1, 2, 3)),
    *("torch.cat([{x}, {y}], {d})", "torch.stack([{x}, {y}], {d})", "F.pad({x}, (1, 2))"),
    *("F.pad({x}, (1, 1, 0, 1), 'reflect')", "F.pad({x}, (2, 0), 'replicate')"),
    *("F.prelu({x}, weight({C}))", "F.relu6({x})", "F.normalize({x}, dim={d})", "{x}.var({d})"),
    *("F.interpolate({x}, scale_factor=2)", "F.pixel_shuffle({x}, 2)", "F.pixel_unshuffle({x}, 2)"),
]
TYPED = [
    *("{x}.sin()", "{x}.cumsum({d})", "{x}.flip({d})", "{x}.roll(1, {d})", "{x}.tril()"),
    *("{x}.erf()", "{x}.abs().add(1) ** 1.3", "{x}.tanh().cumprod({d})", "{x}.prod({d})"),
    *("torch.where({x} > 0.1, {x}, {y})", "{x}.masked_fill({y} > 0.3, 2)", "{x} @ {x}.mT / 4"),
    *("{x} * (({x} > 0) ^ ({y} < 0.2))", "{x} + ({y} * 3).long() % 3", "{x} - ({x} * 2).round()"),
    *("{x} * ({x} > 0.2).any({d}, keepdim=True)", "{x} / (1 + ({x} > 0).cumsum({d}))"),
    *("{x} + ({x}.sigmoid() * 9).byte().mT.contiguous().mT // 2", "{x} + {x}.int().flip({d})"),
    *("{x}.gather({d}, {x}.argmax({d}, keepdim=True))", "{x}.amin({d}) + {x}.min({d}).indices"),
    *("{x}.index_select({d}, torch.arange(2))", "{x}[[1, 0]]", "{x}[:, [0, -1]]"),
    *("F.embedding(({x} > 0).long().sum(-1) % 3, weight(3, 4))", "{x}.diff(dim={d})"),
    *("{x} + torch.arange({x}.shape[-1]) / {x}.shape[0]", "torch.full_like({x}, 2) + {y}"),
    *("{x}.index_put((torch.tensor([0, 0]),), {x}[0], True)", "torch.lerp({x}, {y}, 0.3)"),
    "{x}.scatter({d}, {x}.argmin({d}, keepdim=True), 0.5)",
    "torch.einsum('a...b,a...c->abc', {x}, {x}) / 8",
    *("F.scaled_dot_product_attention({x}, {y}, {y})", "({x} @ {y}.mT).softmax(-1) @ {y}"),
    "F.scaled_dot_product_attention({x}, {y}, {y}, is_causal=True, scale=0.3)",
    "F.scaled_dot_product_attention({x}, {y}, {y}, {x}[..., :1] > {y}.mT[..., :1, :])",
    "F.cross_entropy({x}, {y}.argmax(1), reduction='none', ignore_index=1)",
    *("F.huber_loss({x}, {y}, reduction='none')", "{x} * F.mse_loss({x}, {y})"),
    *(f"F.interpolate({{x}}, scale_factor=1.1, mode='{n}linear')" for n in ("", "bi", "tri")),
    *("F.interpolate({x}, size=5, mode='bicubic')", "F.pad({x}, (1, 1), 'circular')"),
]
FALLBACKS = [
    *("{x}.erfc()", "{x}.logcumsumexp({d})", "{x}.sort({d}).values", "{x}.median()"),
    *("{x}.double().tanh().float()", "{x}.cummax({d})[0]", "{x} + ({x} * 2).short()"),
    *("torch.aminmax({x}, dim={d}).max", "{x}.norm(-torch.inf, {d})", "{x} - {x}.nanmedian()"),
    "{x}.clamp(max={x}.kthvalue(2, {d}, keepdim=True).values.detach())",
    "torch.cdist({x}, weight(3, {L}), p=torch.inf)",
    "torch.zeros_like({x}).scatter_reduce({d}, ({x} > 0).long(), {x}, 'amax', include_self=False)",
    *("{x}.topk(2, {d}).values", "{x}.gather({d}, {x}.argsort({d}))"),
    *("{x}.repeat_interleave(2, {d})", "F.avg_pool2d({x}, 2, divisor_override=3)"),
    *("F.max_pool2d({x}, 2, return_indices=True)[0]", "F.lp_pool2d({x}.abs() + 1, 2, 2)"),
    *("F.unfold({x}, 2)", "F.channel_shuffle({x}, 2)", "F.local_response_norm({x}, 2)"),
    "F.max_pool1d({x}.double(), 2).float()",
    "F.conv2d({x}.double(), weight(2, {C}, 1, 1).double()).float()",
    "F.group_norm({x}.double(), 1).float()",
    "F.batch_norm({x}.double(), None, None, training=True).float()",
    *("F.interpolate({x}, scale_factor=1.7)", "torch.fft.rfft({x}, dim={d}).abs()"),
]
DRAWS = [
    *("F.dropout({x}, 0.3)", "F.dropout({x}, 0.5)", "F.dropout({x}.double()).float()"),
    *("F.dropout1d({x})", "F.dropout2d({x})", "F.alpha_dropout({x}, training=True)"),
    *("{x} + torch.randn_like({x})", "{x} * torch.rand({L})", "F.rrelu({x}, training=True)"),
    *("{x} * torch.bernoulli({x}.detach().sigmoid())", "F.gumbel_softmax({x}, dim={d})"),
]
VIEWS = [
    *("{x}.transpose({d}, {e})", "{x}.movedim(1, -1)", "{x}.movedim(-1, 1)", "{x}.mT"),
    *("{x}.flatten(1)", "{x}.flatten(2)", "{x}.flatten(0, 1)", "{x}.view(-1, {L})"),
    *("{x}.unsqueeze({d})", "{x}.squeeze({d})", "{x}.select({d}, 1)", "{x}.narrow({d}, 1, 1)"),
    *("{x}[..., ::2]", "{x}[:, 1:]", "{x}.chunk(2, {d})[1]", "{x}.unflatten(1, (2, -1))"),
    *("{x}.expand(2, *{x}.shape)", "{x}.unfold({d}, 2, 1)", "{x}.diagonal()", "{x}.detach()"),
    "{x}.contiguous().as_strided((2, 3), (2, 1))",
    "{x}.as_strided({x}.shape[::-1], {x}.stride()[::-1])",
]
MUTATIONS = [
    *("{x}.add_({y}.clone())", "{x}.mul_(0.5)", "{x}.relu_()", "{x}.copy_({y}.clone())"),
    *("{x}.cumsum_({d})", "{x}.tril_()", "{x}.masked_fill_({x} > 0.4, 0.1)"),
    *("{x}.select({d}, 0).zero_()", "{x}[..., 1:].sub_(1)", "F.dropout({x}, inplace=True)"),
    *("{x}.uniform_()", "{x}.normal_()", "{x}.detach().mul_(2)", "{x}.clamp_(-0.4, 0.6)"),
    *("{x}.index_fill_({d}, torch.tensor([0]), 1)", "{x}.mT.add_(1)", "{x}.fill_(0.5)"),
    *("{x}.index_add_({d}, torch.tensor([0]), {x}.sum({d}, True))", "F.hardswish({x}, True)"),
    *("{x}.index_put_(({x} > 0.3,), torch.tensor(0.1))", "{x}[1:].copy_({x}[:-1].clone())"),
]
KINDS = [
    (LAYERS, 3),
    (FUSED, 7),
    (TYPED, 6),
    (FALLBACKS, 3),
    (DRAWS, 2),
    (VIEWS, 5),
    (MUTATIONS, 2),
]
BREAK = "torch._dynamo.graph_break()"
MOST_ELEMENTS = 3000


@dataclass
class Program:
    gradients: bool
    dynamic: bool
    layouts: list = field(default_factory=list)  # For each input: its shape, order and gap.
    state: list = field(default_factory=list)  # The parameters and the buffers.
    lines: list = field(default_factory=list)
    results: list = field(default_factory=list)

    def __str__(self):
        inputs = ", ".join(f"v{i}" for i in range(len(self.layouts)))
        lines = [*self.lines, f"return [{', '.join(self.results)}]"]
        return "\n    ".join([f"def program(state, {inputs}):", *lines])

    @property
    def values(self):
        return [
            f"v{i}" for i in range(len(self.layouts) + len(self.lines) - self.lines.count(BREAK))
        ]

    def function(self):
        names = {"torch": torch, "F": F, "checkpoint": checkpoint, "__name__": __name__}
        exec(str(self), names)
        return names["program"]

    def arguments(self, more_rows=0, noise=0.0):
        """New leaves, and the arguments that come of them. `noise` moves them a little."""
        generator = torch.Generator().manual_seed(len(self.layouts))
        leaves, inputs = [], []

        def leaf(x, learned):
            moved = x * (1 + noise * torch.randn(x.shape, generator=generator))
            leaves.append(moved.requires_grad_(learned and self.gradients))
            return moved

        for i, ((rows, *rest), order, gap) in enumerate(self.layouts):
            shape = [rows + more_rows, *rest[:-1], rest[-1] + gap]
            shape[-2] += more_rows * (len(shape) > 3)
            x = leaf(torch.randn([shape[axis] for axis in order], generator=generator), i == 0)
            inputs.append(x.clone().movedim(list(range(x.dim())), order)[..., : rest[-1]])
        state = [leaf(x, learned) for x, learned in self.state]
        return leaves, [state, *inputs]


def _layout(rng, shape):
    axes = list(range(len(shape)))
    order = rng.choice([axes, axes, [0, *axes[2:], 1], rng.sample(axes, len(axes))])
    return shape, order, rng.choice([0, 0, 0, 2])


def _values(program):
    """Every value so far, or None if eager refuses the program or its backward pass."""
    leaves, arguments = program.arguments()
    try:
        with warnings.catch_warnings(action="error"):
            values = program.function()(*arguments)
            if losses := [y.sum() for y in values if y.requires_grad]:
                sum(losses).backward()
    except (RuntimeError, ValueError, IndexError, AssertionError, Warning):
        return None
    tensors = values + [x.grad for x in leaves if x.grad is not None]
    sound = all(0 < x.numel() <= MOST_ELEMENTS and x.abs().max() < 1e3 for x in tensors)
    return values if sound and values[-1].dim() <= 5 else None


def _overlaps_itself(x):
    addresses = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return addresses.unique().numel() < x.numel()


def _add_line(rng, program, values, kind):
    newest = len(values) - 1
    i = newest if rng.random() < 0.75 else rng.randint(0, newest)
    shape = values[i].shape
    if len(shape) < 2:
        i, shape = 0, values[0].shape
    if kind is MUTATIONS and _overlaps_itself(values[i]):  # Eager leaves the outcome open.
        return None
    alike = [j for j, y in enumerate(values) if y.shape[-1:] == shape[-1:]]
    d, e = rng.sample(range(len(shape)), 2)
    text = rng.choice(kind).format(
        x=f"v{i}", y=f"v{rng.choice(alike)}", d=d, e=e, C=shape[1], L=shape[-1]
    )
    if "normal_" in text and not values[i].permute(values[i].dim_order()).is_contiguous():
        return None  # Tracing fills a dense tensor instead, which draws other numbers.
    before = len(program.state), len(program.lines), len(program.results)

    def declare(match):
        sizes = [int(n) for n in match[2].split(",")]
        learned = match[1] == "weight"
        x = torch.randn(sizes) * (sizes[0] / torch.Size(sizes).numel()) ** 0.5
        program.state.append((x if learned else x.abs() + 0.5, learned and rng.random() < 0.85))
        return f"state[{len(program.state) - 1}]"

    repeatable = kind not in (MUTATIONS, VIEWS) and "buffer" not in text
    text = re.sub(r"(weight|buffer)\(([^)]*)\)", declare, text)
    if repeatable and program.gradients and rng.random() < 0.1:
        text = f"checkpoint(lambda v{i}: ({text}).tanh(), v{i}, use_reentrant=False)"
    program.lines.append(f"v{len(values)} = {text}")
    program.results.append(f"v{len(values)}")
    if (grown := _values(program)) is None:
        for part, length in zip(
            (program.state, program.lines, program.results), before, strict=True
        ):
            del part[length:]
    return grown


def draw(rng: random.Random, favoured=()):
    """Any `favoured` lines make up about a third of the program."""
    kinds = [*KINDS, (favoured, 12)] if favoured else KINDS
    program = Program(gradients=rng.random() < 0.55, dynamic=rng.random() < 0.2)
    shape = [
        rng.choice([1, 2, 3]),
        *rng.choices([1, 2, 4, 4, 5, 6], k=rng.choice([1, 2, 2, 3, 3, 4])),
    ]
    program.layouts = [_layout(rng, shape) for _ in range(2)]
    program.results = ["v0", "v1"]
    values = program.arguments()[1][1:]
    count = rng.randint(5, 12)
    rounds = 0
    while len(values) < count:
        if (rounds := rounds + 1) > 200:  # Eager accepts no further line, so start again.
            return draw(rng, favoured)
        (kind,) = rng.choices(*zip(*kinds, strict=True)) if program.lines else [LAYERS]
        for _ in range(10):
            if grown := _add_line(rng, program, values, kind):
                values = grown
                if rng.random() < 0.07:
                    program.lines.append(BREAK)
                break
    first, *others, last = program.results[2:]
    program.results = [name for name in (first, *others) if rng.random() < 0.25] + [last]
    return program
