"""Generates receipts for images.mjs, as JPEG files and answers.json. It requires Pillow.

    python bench/receipts.py OUTPUT_DIRECTORY [COUNT] [SEED]
"""
import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter, ImageFont

SHOP_NAMES = "Maple Harbor Copper Willow Summit Lantern Orchard Granite".split()
SHOP_KINDS = "Market Bakery Grocery Cafe Deli".split()
ITEM_NAMES = "Milk Bread Coffee Apples Cheese Butter Rice Soap Honey Pasta Eggs Tea".split()
WIDTH, HEIGHT, MARGIN, LINE_HEIGHT = 600, 1200, 50, 70


def create_receipt(rng):
    items = [(name, rng.randrange(100, 2000) / 100) for name in rng.sample(ITEM_NAMES, rng.randint(3, 6))]
    answer = {
        "shop": f"{rng.choice(SHOP_NAMES)} {rng.choice(SHOP_KINDS)}",
        "date": f"{rng.randint(2020, 2026)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
        "total": round(sum(price for _, price in items), 2),
    }
    lines = [("Date", answer["date"]), ("", "")]
    lines += [(name, f"{price:.2f}") for name, price in items]
    lines += [("", ""), ("TOTAL", f"{answer['total']:.2f}"), ("", ""), ("Thank you", "")]
    image = Image.new("RGB", (WIDTH, HEIGHT), (rng.randint(235, 255), rng.randint(235, 250), rng.randint(225, 245)))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(40)
    draw.text((WIDTH / 2, 100), answer["shop"], "black", ImageFont.load_default(56), "mm")
    for index, (label, value) in enumerate(lines):
        draw.text((MARGIN, 200 + index * LINE_HEIGHT), label, "black", font)
        draw.text((WIDTH - MARGIN, 200 + index * LINE_HEIGHT), value, "black", font, "ra")
    rotated = image.rotate(rng.uniform(-2, 2), Image.BICUBIC, fillcolor="gray")
    return rotated.filter(ImageFilter.GaussianBlur(0.6)), answer


def write_receipts(output_directory, count=6, seed=1):
    rng, answers = random.Random(seed), {}
    output_directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image, answers[f"{index}.jpg"] = create_receipt(rng)
        image.save(output_directory / f"{index}.jpg", quality=85)
    (output_directory / "answers.json").write_text(json.dumps(answers, indent=1))


write_receipts(Path(sys.argv[1]), *map(int, sys.argv[2:]))
