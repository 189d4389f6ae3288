import io

import cv2
import numpy as np
import pytest
import timm
from PIL import Image

import jaxperturb as jp
from tests.helpers import channels_last


def sized(height, width, channels=3, **options):
    return jp.Classifier(lambda x: x.mean((1, 2)), input_shape=(height, width, channels), **options)


def read(path, size=None, **options):
    width, height = size or Image.open(path).size
    return jp.load_images(path, sized(height, width), fit="squash", **options)[0]


@pytest.fixture(scope="module")
def files(shared):
    return shared / "data/image-files"


@pytest.fixture
def picture():
    return np.random.default_rng(0).integers(0, 256, (30, 41, 3), np.uint8)


def opencv_on_white(path):
    """Another decoder's view of the file."""
    raw = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
    pixels = np.atleast_3d(raw) / np.iinfo(raw.dtype).max
    if pixels.shape[2] == 4:
        pixels = pixels[..., :3] * pixels[..., 3:] + 1 - pixels[..., 3:]
    return np.broadcast_to(pixels[..., ::-1], (*raw.shape[:2], 3))


def test_every_unusual_file_looks_as_it_does_to_opencv(files):
    turned = ("hopper_orientation_6.webp", "exif2c08.png")
    paths = [*files.glob("pngsuite/*.png"), *files.glob("pillow/*.*")]
    ranges = {path: (0, 65535) for path in paths if path.name.startswith("16bit")}  # nearly black
    errors = {
        path.name: np.abs(read(path, pixel_range=ranges.get(path)) - opencv_on_white(path)).mean()
        for path in paths
        if path.name not in turned and "cmyk" not in path.name
    }
    assert len(errors) > 170
    assert {name: error for name, error in errors.items() if error > 0.005} == {}


def test_all_eight_orientations_come_out_upright(files):
    upright = read(files / "exif/Landscape_1.jpg", (90, 60))
    for number in range(2, 9):
        assert (
            np.abs(read(files / f"exif/Landscape_{number}.jpg", (90, 60)) - upright).mean() < 0.01
        )


@pytest.mark.parametrize(
    ("unusual", "clean"),
    [
        ("hopper_orientation_6.webp", "hopper.png"),
        ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg"),
        ("tiff_strip_cmyk_jpeg.tif", "pil_sample_rgb.jpg"),
    ],
)
def test_unusual_files_look_like_their_clean_twins(files, unusual, clean):
    assert np.abs(read(files / "pillow" / unusual) - read(files / "pillow" / clean)).mean() < 0.06


def test_rotation_depth_and_transparency(tmp_path, picture):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(picture)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_allclose(read(tmp_path / "turned.png", (41, 30)), picture / 255, atol=1e-6)

    deep = picture[..., 0].astype(np.uint16) * 200 + 7
    Image.fromarray(deep).save(tmp_path / "deep.png")
    np.testing.assert_allclose(read(tmp_path / "deep.png")[..., 2], deep / 65535, atol=1e-6)

    Image.new("RGBA", (4, 4), (0, 255, 0, 51)).save(tmp_path / "faint.png")
    np.testing.assert_allclose(read(tmp_path / "faint.png")[0, 0], [0.8, 1, 0.8], atol=1e-6)


@pytest.mark.parametrize(
    ("fit", "mode"), [("crop", "center"), ("squash", "squash"), ("pad", "border")]
)
@pytest.mark.parametrize("size", [(16, 16), (21, 12)])
def test_fitting_is_timms(tmp_path, picture, fit, mode, size):
    Image.fromarray(picture).save(tmp_path / "a.png")
    how = jp.Preprocessing((int(size[0] / 0.9), int(size[1] / 0.9)), fit, "bicubic")
    ours = jp.load_images(tmp_path / "a.png", sized(*size, mean=(0.1, 0.2, 0.3), preprocessing=how))
    transform = timm.data.create_transform(
        (3, *size),
        interpolation="bicubic",
        crop_pct=0.9,
        crop_mode=mode,
        mean=(0.1, 0.2, 0.3),
        normalize=False,
    )
    assert (ours[0] * 255).round().tolist() == channels_last(
        transform(Image.fromarray(picture))
    ).tolist()


def test_a_grey_model_gets_luminance(tmp_path):
    Image.new("RGB", (9, 9), (255, 0, 0)).save(tmp_path / "red.png")
    assert jp.load_images([tmp_path / "red.png"], sized(4, 4, 1)) == pytest.approx(0.299, abs=0.003)


def test_a_thin_strip_is_cropped_without_being_blown_up(tmp_path):
    strip = np.zeros((1, 3_000_000), np.uint8)
    strip[:, 1_499_000:1_501_000] = 255
    Image.fromarray(strip).save(tmp_path / "strip.png")
    assert (jp.load_images(tmp_path / "strip.png", sized(224, 224)) == 1).all()


def encoded(image, kind):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "none of JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "none of JPEG"),
        (encoded(Image.effect_noise((99, 99), 50), "JPEG")[:900], "truncated"),
        (encoded(Image.new("F", (4, 4), 300.0), "TIFF"), "unclear what is white"),
        (b"P5 30000 30000 255 ", "exceeds limit"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(jp.UnreadableImageError, match=rf"bad\.jpg.*{reason}"):
        jp.load_images([tmp_path / "bad.jpg"], sized(8, 8))
