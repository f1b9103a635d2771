"""Pictures as `data:` URLs, so that HTML and SVG need no other files."""

import base64
import io
from typing import Any

from PIL.Image import Image


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def png_url(image: Image, **options: Any) -> str:
    """`options` are Pillow's, such as `optimize` and `compress_level`."""
    image.save(file := io.BytesIO(), "png", **options)
    return data_url("image/png", file.getvalue())
