"""A prompt's images: checked, cut into tiles, and given their places among its tokens."""

import bisect
import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from tandem.api.settings import FrontOptions
from tandem.errors import RequestError
from tandem.images.photo import Photo
from tandem.images.sources import Sources
from tandem.messages import Tile
from tandem.models.encoders.vision import Vision
from tandem.text.markers import Span
from tandem.text.tokenizer import Tokenizer

_CACHED_PIXEL_BYTES = 128 << 20


class Images:
    """May be called from any thread."""

    def __init__(
        self, vision: Vision, tokenizer: Tokenizer, options: FrontOptions, most: int
    ) -> None:
        self._vision, self._most = vision, most
        self._token_id = tokenizer.token_id(vision.placeholder)
        self._sources = Sources(options.allowed_media_domains, options.allowed_local_media_path)
        # A chat sends its images again with every turn, and resizing one takes tenths of a second.
        self._tiles = LRUCache[tuple[str, bytes], list[Tile]](
            _CACHED_PIXEL_BYTES, lambda tiles: sum(len(tile.pixels) for tile in tiles)
        )
        self._lock = threading.Lock()

    def open(self, given: Sequence[Any]) -> list[Photo]:
        if len(given) > self._most:
            message = (
                f"there are more images than the limit of {self._most} (--limit-mm-per-prompt)"
            )
            raise RequestError(message, "messages")
        photos = []
        for number, source in enumerate(given):
            with _about(number):
                photos.append(photo := Photo(self._sources.read(source)))
                self._vision.sizes(*photo.size)
        return photos

    def written_out(
        self, text: str, literal: Sequence[Span], photos: list[Photo]
    ) -> tuple[str, list[Span]]:
        """Each marker that is not in a `literal` span stands for the next image."""
        marker, sealed = self._vision.marker, {start for start, _ in literal}
        places, at = [], -1
        while (at := text.find(marker, at + 1)) >= 0:
            places += [at] * (at not in sealed)
        if len(places) != len(photos):
            message = f"the prompt has {marker} {len(places)} times, for {len(photos)} images"
            raise RequestError(message, "prompt")
        pieces, shifts, end = list[str](), [0], 0
        for at, photo in zip(places, photos, strict=True):
            written = self._vision.text(*photo.size)
            pieces += text[end:at], written
            shifts.append(shifts[-1] + len(written) - len(marker))
            end = at + len(marker)
        moved = ((span, shifts[bisect.bisect(places, span[0])]) for span in literal)
        spans = [(start + shift, stop + shift) for (start, stop), shift in moved]
        return "".join(pieces) + text[end:], spans

    def tiles(self, token_ids: Sequence[int], photos: list[Photo], salt: str) -> tuple[Tile, ...]:
        vision, placed, used = self._vision, [], 0
        places = [at for at, token in enumerate(token_ids) if token == self._token_id]
        counts = [vision.tokens(*size) for photo in photos for size in vision.sizes(*photo.size)]
        if len(places) != sum(counts):
            raise RequestError(
                f"the images need {vision.placeholder} {sum(counts)} times, and the prompt has it "
                f"{len(places)} times; an image cannot be truncated",
                "prompt",
            )
        for number, photo in enumerate(photos):
            with _about(number):
                for tile in self._cut(photo, salt):
                    start, used = places[used], used + tile.count
                    if places[used - 1] != start + tile.count - 1:
                        raise RequestError("other tokens stand among its own")
                    placed.append(replace(tile, start=start))
        return tuple(placed)

    def _cut(self, photo: Photo, salt: str) -> list[Tile]:
        """The salt keeps one caller from telling by the time what another has sent."""
        with self._lock:
            if known := self._tiles.get((salt, photo.digest)):
                return known
        tiles = []
        for part in self._vision.cut(photo.pixels()):
            pixels, count = part.tobytes(), self._vision.tokens(*part.size)
            key = hashlib.sha256(repr((salt, part.size)).encode() + pixels).digest()
            whole = self._vision.sees_ahead != "nowhere"
            tiles.append(
                Tile(start=0, count=count, key=key, width=part.width, pixels=pixels, whole=whole)
            )
        if self._tiles.getsizeof(tiles) <= self._tiles.maxsize:
            with self._lock:
                self._tiles[salt, photo.digest] = tiles
        return tiles


@contextmanager
def _about(number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        message = f"image {number + 1} cannot be used: {error}"
        raise RequestError(message, "messages", "invalid_image") from None
