"""Every benchmark, by name."""

from collections.abc import Callable
from functools import partial

import jaxperturb as jp
from benchmarks import attacks, attributions, masks, patches, training
from benchmarks.case import Case
from benchmarks.extremal import extremal
from benchmarks.forward import forward
from benchmarks.grad_cam import PEERS, grad_cam
from benchmarks.gradient import gradient
from benchmarks.workload import Workload

CASES: dict[str, Callable[[Workload], Case]] = {
    "pixel-mask": partial(masks.pixel_mask, count=1, samples=16, steps=10),
    "pixel-mask-batch": partial(masks.pixel_mask, count=8, samples=2, steps=10),
    "meaningful": partial(masks.meaningful, count=1, samples=1, steps=100),
    "meaningful-batch": partial(masks.meaningful, count=8, samples=1, steps=20),
    "wavelet-mask": partial(masks.frame_mask, method=jp.WaveletMask(), steps=4),
    "shearlet-mask": partial(masks.frame_mask, method=jp.ShearletMask(), steps=4),
    "integrated-gradients": attributions.integrated_gradients,
    "smooth-grad": attributions.smooth_grad,
    "occlusion": attributions.occlusion,
    "extremal": partial(extremal, count=1, areas=[0.1], steps=100),
    "extremal-areas": partial(extremal, count=1, areas=[0.025, 0.05, 0.1, 0.2], steps=50),
    "extremal-batch": partial(extremal, count=8, areas=[0.1], steps=25),
    "forward": partial(forward, count=32),
    "gradient": partial(gradient, count=8, steps=3),
    "grad-cam": partial(grad_cam, count=1),
    "grad-cam-batch": partial(grad_cam, count=16),
    **{name: partial(grad_cam, count=16, variant=name) for name in list(PEERS)[1:]},
    "pgd": partial(attacks.pgd, early_exit=True),
    "pgd-full": partial(attacks.pgd, early_exit=False),
    "apgd": attacks.apgd,
    "fool": attacks.fool,
    "curve": attacks.curve,
    "patch": patches.train,
    "locate-patch": patches.locate,
    **{name: partial(patches.inpaint, name=name) for name in patches.NETWORKS},
    "train": training.train,
    "train-pgd": partial(training.train, adversarial=True),
}
