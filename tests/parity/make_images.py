"""Writes one 32x32 image in many formats, with Pillow.

Its left half is red or dark grey. Its right half is blue, light grey, or blue and transparent.
"""

from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parent / "fixtures/images"
ORIENTATION = 0x0112


def halves(left: object, right: object, dtype: type = np.uint8) -> Image.Image:
    return Image.fromarray(np.array([[left] * 16 + [right] * 16] * 32, dtype))


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    colour = halves((200, 30, 30), (30, 30, 200))
    colour.convert("CMYK").save(FOLDER / "colour-cmyk.jpg", quality=95)
    colour.save(FOLDER / "colour-progressive.Jpg", progressive=True, quality=95)
    colour.save(FOLDER / "colour-jpeg.png", "JPEG", quality=95)
    colour.save(FOLDER / "colour-lossy.webp", quality=95)
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    lying = colour.transpose(Image.Transpose.ROTATE_90)
    for name in ["colour-turned.jpg", "colour-turned-png.png", "colour-turned-webp.webp"]:
        lying.save(FOLDER / name, exif=exif, quality=95)

    halves(64, 192).save(FOLDER / "grey-8.jpg", quality=95)
    halves(64 * 257, 192 * 257, np.uint16).save(FOLDER / "grey-16.png")

    clear = halves((200, 30, 30, 255), (30, 30, 200, 0))
    clear.save(FOLDER / "clear-rgba.png")
    clear.save(FOLDER / "clear-lossless.webp", lossless=True, exact=True)
    palette = halves(0, 1)
    palette.putpalette([200, 30, 30, 30, 30, 200])
    palette.save(FOLDER / "clear-palette.png", transparency=1)
    halves((64, 255), (192, 0)).save(FOLDER / "cleargrey-alpha.png")


if __name__ == "__main__":
    main()
