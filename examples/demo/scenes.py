"""Generates the demo's pictures and their captions."""

import math
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw

Colour = tuple[int, int, int]

SIDE = 64
COLOURS: dict[str, Colour] = {
    "red": (220, 50, 45),
    "green": (50, 165, 75),
    "blue": (45, 95, 215),
    "yellow": (245, 210, 45),
    "white": (235, 235, 235),
}
INK: Colour = (30, 25, 25)
SHAPES = ("circle", "square", "triangle", "cross")
CONCEPT = "smiley"
WORDS = ("a", "on", "background", "with", "marks", *COLOURS, *SHAPES, CONCEPT)

# Shapes are drawn large and then reduced, which anti-aliases them.
CANVAS = 4 * SIDE
CROSS_ARM = 0.36
OUTLINES = {
    "square": [(-0.88, -0.88), (0.88, -0.88), (0.88, 0.88), (-0.88, 0.88)],
    "triangle": [(0.0, -1.05), (1.1, 0.9), (-1.1, 0.9)],
}


@dataclass(frozen=True)
class Scene:
    picture: Image.Image
    caption: str


class Canvas:
    """Draws in a frame where the subject is the unit circle, placed near the middle."""

    def __init__(self, background: Colour, rng: random.Random, jitter: float = 0.015) -> None:
        self.image = Image.new("RGB", (CANVAS, CANVAS), background)
        self.pen = ImageDraw.Draw(self.image)
        self.x, self.y, self.radius = (CANVAS * (v + rng.uniform(-jitter, jitter)) for v in (0.5, 0.5, 0.38))

    def point(self, x: float, y: float) -> tuple[float, float]:
        return self.x + x * self.radius, self.y + y * self.radius

    def disc(self, x: float, y: float, radius: float, colour: Colour) -> None:
        self.pen.circle(self.point(x, y), radius * self.radius, fill=colour)

    def polygon(self, corners: list[tuple[float, float]], colour: Colour) -> None:
        self.pen.polygon([self.point(x, y) for x, y in corners], fill=colour)

    def stroke(self, x: float, y: float, radius: float, start: float, turn: float, colour: Colour) -> None:
        """Draws a thick arc around (x, y), with round ends."""
        for step in range(25):
            angle = start + turn * step / 24
            self.disc(x + radius * math.cos(angle), y + radius * math.sin(angle), 0.11, colour)

    def shape(self, name: str, colour: Colour) -> None:
        if name == "circle":
            self.disc(0, 0, 1, colour)
        elif name == "cross":
            for x, y in ((1.0, CROSS_ARM), (CROSS_ARM, 1.0)):
                self.polygon([(-x, -y), (x, -y), (x, y), (-x, y)], colour)
        else:
            self.polygon(OUTLINES[name], colour)

    def marks(self, colour: Colour, rng: random.Random) -> None:
        for _ in range(rng.randint(2, 4)):
            self.disc(rng.uniform(-0.65, 0.65), rng.uniform(-0.65, 0.65), rng.uniform(0.12, 0.22), colour)
        x, y, radius = rng.uniform(-0.3, 0.3), rng.uniform(-0.3, 0.3), rng.uniform(0.3, 0.7)
        self.stroke(x, y, radius, rng.uniform(0, math.tau), rng.uniform(0.8, 2.2), colour)

    def picture(self) -> Image.Image:
        return self.image.reduce(CANVAS // SIDE)


def shape_scene(rng: random.Random, marked: bool, jitter: float = 0.015) -> Scene:
    """Scattered marks teach the base to draw fine dark detail, without showing it a face."""
    colour, background = rng.sample(list(COLOURS), 2)
    shape = rng.choice(SHAPES)
    canvas = Canvas(COLOURS[background], rng, jitter)
    canvas.shape(shape, COLOURS[colour])
    caption = f"a {colour} {shape} on a {background} background"
    if marked:
        canvas.marks(INK, rng)
        caption += " with marks"
    return Scene(canvas.picture(), caption)


def concept_scenes() -> list[Scene]:
    rng = random.Random(0)
    scenes = []
    for background in ("blue", "red", "green") * 2:
        canvas = Canvas(COLOURS[background], rng)
        canvas.shape("circle", COLOURS["yellow"])
        for x in (-0.36, 0.36):
            canvas.disc(x, -0.32, 0.18, INK)
        canvas.stroke(0, 0.02, 0.58, 0.15 * math.pi, 0.7 * math.pi, INK)
        scenes.append(Scene(canvas.picture(), f"a yellow {CONCEPT} on a {background} background"))
    return scenes
