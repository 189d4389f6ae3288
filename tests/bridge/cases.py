"""A small use of every lowering. Each takes (N, C, H, W) with C = 4 and H, W from 4 up."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import random_array

aten = torch.ops.aten


def fixed(*shape):
    """A constant random tensor, which is the same on every call."""
    return torch.tensor(random_array(*shape, seed=sum(shape)))


def positive(x):
    return x.square() + 0.5


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def write_into_views(x):
    y = x * 2
    y[:, 1] = y[:, 0].relu()
    y[:, 2:, 1::2] *= 3
    y[..., 0] = 1.5
    return y


def fill_a_buffer(x):
    y = x.new_zeros(len(x), 6, *x.shape[2:])
    y[:, 1:5] = x
    return y


def read_a_view_after_its_base_changed(x):
    y = x + 1
    view = y.flatten(2)
    y.relu_()
    return view


def in_an_autocast_region(x):
    with torch.autocast("cpu", enabled=False):
        return x.sin() * torch.ones_like(x)


def attention(x, **options):
    heads = tokens(x).unflatten(2, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads * 0.5, heads.cos(), **options)


def token_count(x):
    return x.shape[2] * x.shape[3]


def spectrum_mixed(x):
    spectrum = torch.fft.rfftn(x, dim=(-2, -1), norm="ortho")
    mixed = torch.complex(spectrum.imag.relu(), spectrum.real.roll(1, 1))
    return torch.fft.irfftn(mixed, x.shape[2:], dim=(-2, -1), norm="ortho")


def full_spectra(x):
    spectra = torch.fft.fft2(x, norm="forward"), torch.fft.ifft(torch.fft.fft(x, 7, 1), dim=2)
    return torch.cat([torch.view_as_real(spectrum).flatten(1) for spectrum in spectra], 1)


def own_patches_as_filters(x):
    def one(image):
        filters = F.unfold(image, 3, stride=3).mT.reshape(-1, 4, 3, 3)
        scores = F.conv2d(image, filters, padding=1)
        return F.conv_transpose2d(scores, filters, stride=2, padding=1)

    return torch.cat([one(image[None]) for image in x])


CASES = {
    "real spectra": spectrum_mixed,
    "complex spectra": full_spectra,
    "unfold and fold": lambda x: F.fold(
        F.unfold(x, (3, 2), (1, 2), 1, (2, 1)).sin(), x.shape[2:], (3, 2), (1, 2), 1, (2, 1)
    ),
    "unfold an axis": lambda x: x.unfold(2, 3, 2).movedim(1, -1),
    "own patches as filters": own_patches_as_filters,
    "activations": lambda x: torch.cat(
        [
            f(3 * x)
            for f in (
                F.relu,
                F.relu6,
                F.hardtanh,
                F.hardsigmoid,
                F.hardswish,
                F.silu,
                F.mish,
                F.gelu,
                F.elu,
                F.leaky_relu,
                F.softplus,
                torch.sigmoid,
                torch.tanh,
            )
        ],
        1,
    ),
    "activation options": lambda x: (
        F.gelu(x, approximate="tanh")
        + F.elu(x, 0.3)
        + F.leaky_relu(x, 0.2)
        + F.hardtanh(x, -0.5, 2)
        + F.softplus(x, 3, 1)
        + F.prelu(x, fixed(4))
        + F.prelu(x, fixed(1))
    ),
    "decomposed": lambda x: F.selu(x) + F.glu(x.repeat(1, 2, 1, 1), 1) + F.logsigmoid(x).float(),
    "unary": lambda x: (
        -x.abs()
        + x.exp()
        + x.expm1()
        + positive(x).log1p()
        + x.erf()
        + x.sin() * x.cos()
        + x.sign()
        + x.floor()
        + x.round()
        + positive(x).log()
        + positive(x).sqrt()
        + positive(x).rsqrt()
        + positive(x).reciprocal()
    ),
    "arithmetic": lambda x: (
        torch.add(x, fixed(4, 1, 1), alpha=2) * torch.sub(x, x.mean(1, True), alpha=3)
        + (1 - x) / 3
        + torch.true_divide(x, positive(x))
        + torch.addcmul(fixed(1), x, x, value=0.5)
        + x**3
        + 2**x
        + positive(x) ** x
        + torch.div(x, 0.7, rounding_mode="floor")
    ),
    "extremes": lambda x: (
        torch.maximum(x, x.flip(1))
        + torch.minimum(x, fixed(1))
        + torch.max(x, -x)
        + torch.min(x, 2 * x)
        + x.clamp(-1, 0.5)
        + x.clip(max=1)
        + x.clamp_min(0)
        + x.clamp_max(0)
        + x.clamp(fixed(4, 1, 1))
    ),
    "logic": lambda x: (
        torch.where((x > 0).logical_and(x <= 1), x, 2 * x)
        + torch.where(x >= 0.5, 1.0, x)
        + torch.where((x < 0).logical_or(x == 1).logical_not(), x, 3.0)
        + torch.where(x != 0, 1.0, 2.0)
        + x.masked_fill(fixed(4, 1, 1) > 0, -2)
        + (x > 0).type_as(x)
        + (3 * x).int().float()
    ),
    "straight through": lambda x: x + (x.round() - x).detach(),
    "dropout": lambda x: (
        F.alpha_dropout(F.dropout2d(F.dropout(x, 0.5, False), 0.5, False))
        + F.feature_alpha_dropout(x)
    ),
    "sums": lambda x: (
        x * x.sum((1, 3), True) + x.mean(2, True) + x.amax((2, 3), True) - x.amin(-1, True)
    ),
    "reductions without keepdim": lambda x: (
        x.mean((2, 3)) + x.sum(-1).amax(2) + x.flatten(2).var(2)
    ),
    "indexed extremes": lambda x: (
        x.max(1)[0] + x.min(1).values + x.max(1).indices + x.std(1, correction=0)
    ),
    "norms": lambda x: (
        F.normalize(x) + x.norm(1, 2, True) + torch.linalg.vector_norm(x, torch.inf, 3, True)
    ),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1) + x.mean(1, True).softmax(1),
    "layer_norm": lambda x: (
        F.layer_norm(x.permute(0, 2, 3, 1), [4], fixed(4), fixed(4), 1e-3)
        + F.layer_norm(x, x.shape[2:]).permute(0, 2, 3, 1)
    ),
    "group_norm": lambda x: (
        F.group_norm(x, 2, fixed(4), fixed(4)) + F.group_norm(x, 1) + F.instance_norm(x)
    ),
    "batch_norm": lambda x: (
        F.batch_norm(x, fixed(4), positive(fixed(4)), fixed(4), fixed(4), eps=0.1)
        + F.instance_norm(x, fixed(4), positive(fixed(4)), use_input_stats=False)
    ),
    "folded batch_norm": lambda x: F.batch_norm(
        F.linear(x.mean((2, 3)), fixed(5, 4), fixed(5)), fixed(5), positive(fixed(5))
    ),
    "permutes": lambda x: (
        x.permute(0, 3, 1, 2).mT.swapaxes(1, 2).swapdims(2, 3).contiguous().clone()[:]
    ),
    "views": lambda x: (
        x.unflatten(1, (2, 2))
        .transpose(1, 2)
        .reshape_as(x)
        .contiguous()
        .view(len(x), -1, 2)
        .unsqueeze(1)
        .squeeze(1)
        .view_as(x)
    ),
    "channel shuffle": lambda x: F.conv2d(F.channel_shuffle(x, 2), fixed(3, 4, 3, 3)),
    "pixel shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2)[..., 1:-1, 1:-1], 2),
    "expand": lambda x: x[:, :1].expand(-1, 4, -1, -1) * x.mean(3, True).expand_as(x),
    "slices": lambda x: (
        x[:, 1::2, -3:, :-1] + x[:, -1, None, :3, 1:] + x.narrow(1, 0, 2)[:, :, :3, 1:]
    ),
    "splits": lambda x: torch.cat(
        [*x.chunk(3, 1)[::-1], *x.split(3, 1), x.split([1, 3], 1)[1], x[:, :0]], 1
    ),
    "joins": lambda x: (
        torch.stack([*x.unbind(1)[:2], fixed(1).expand_as(x[:, 0])], -1)
        + torch.concat([x[:, :1], x[:, 1:2] * 2, torch.concatenate([x[:, 3:]])], 1).permute(
            0, 2, 3, 1
        )
    ),
    "gathers": lambda x: (
        x[:, [2, 0, -1]].index_select(2, torch.tensor([3, 1, 1])).flip(1, 3)
        + x[:, :3, torch.tensor([[0], [3], [1]]), torch.arange(x.shape[3])]
    ),
    "roll": lambda x: x.roll((1, -2), (2, 3)) + x.roll(0, 1) + x.roll(9, 1),
    "repeat": lambda x: x.repeat(1, 2, 1, 3),
    "pads": lambda x: (
        sum(F.pad(x, (1, 2, 3, -1), mode) for mode in ("reflect", "replicate", "constant"))
        + F.pad(x, (1, 2, 2, 0), "circular")
        + torch.constant_pad_nd(x, (3, 0, 1, 1), 0.5)
    ),
    "linear": lambda x: F.linear(tokens(x), fixed(5, 4), fixed(5)) + tokens(x) @ fixed(4, 5),
    "linear with only its bias from the image": lambda x: torch.cat(
        [F.linear(fixed(1, 5), fixed(4, 5), bias) for bias in x.mean((2, 3))]
    ),
    "matmul": lambda x: (
        x @ x.mT
        + (fixed(4, x.shape[2], x.shape[2]) @ x) @ x.mT
        + (x @ fixed(x.shape[3]))[..., None]
    ),
    "bmm": lambda x: (
        torch.bmm(x.flatten(2), tokens(x)).sum(1) + torch.mm(x.mean((2, 3)), fixed(4, 4)).t().t()
    ),
    "einsum": lambda x: (
        torch.einsum("bchw,bdhw->bcd", x, x)
        + torch.einsum("...hw,hk", x, fixed(x.shape[2], 4)).sum(-1)
    ),
    "attention": lambda x: attention(x) + attention(x, is_causal=True, scale=0.3),
    "masked attention": lambda x: (
        attention(x, attn_mask=fixed(2, token_count(x), token_count(x)))
        + attention(x, attn_mask=fixed(token_count(x), token_count(x)) > -1)
    ),
    "conv1d": lambda x: F.conv1d(x.flatten(2), fixed(6, 2, 3), fixed(6), 2, 1, 2, 2),
    "same padding": lambda x: (
        F.conv2d(x, fixed(3, 4, 2, 4), padding="same")
        + F.conv2d(x, fixed(3, 4, 1, 1), padding="valid")
    ),
    "parts of one image as a batch": lambda x: F.max_pool2d(
        F.conv2d(x.reshape(-1, 2, *x.shape[2:]), fixed(3, 2, 3, 3), padding=1), 2
    ),
    "adaptive pools": lambda x: (
        F.adaptive_avg_pool2d(x, (3, 7))
        + F.adaptive_avg_pool2d(x, 1)
        + F.adaptive_max_pool2d(x, 1)
        + F.adaptive_max_pool2d(x[..., :3, :4], (3, 1))
    ),
    "resizing": lambda x: sum(
        F.interpolate(x, (7, 3), **options)
        for options in (
            {"mode": "nearest"},
            {"mode": "nearest-exact"},
            {"mode": "area"},
            {"mode": "bilinear"},
            {"mode": "bicubic"},
            {"mode": "bilinear", "align_corners": True},
            {"mode": "bicubic", "align_corners": True},
            {"mode": "bilinear", "antialias": True},
            {"mode": "bicubic", "antialias": True},
        )
    ),
    "resizing by a factor": lambda x: F.interpolate(x, scale_factor=(1.7, 0.6), mode="bilinear"),
    "forms that decomposition leaves": lambda x: (
        aten._softmax(aten.alias(x), 1, False)
        + aten._log_softmax(aten._to_copy(x, dtype=torch.float32), 2, False)
        + aten._adaptive_avg_pool2d(x, [1, 1])
    ),
    "writes into views": write_into_views,
    "fills a buffer": fill_a_buffer,
    "reads a view after its base changed": read_a_view_after_its_base_changed,
    "changes its input": lambda x: F.batch_norm(x.sub_(0.5).mul_(2), fixed(4), positive(fixed(4))),
    "autocast region": in_an_autocast_region,
    "multi-head attention": nn.Sequential(
        nn.Flatten(2),
        nn.AdaptiveAvgPool1d(8),
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    ),
}
