"""Files that users take for a trace, each with what it is and what to do."""

import re

_LFS = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid \S+\s+size (\d{1,18})\b")
_EVENT_ARRAY = re.compile(rb'\s*\[\s*\{[^{}]{0,4096}?"ev"\s*:\s*"')
_WEIGHTS = re.compile(
    rb'GGUF|\x93NUMPY|\x89HDF\r\n|.{4}\0{4}\{"(?:__metadata__|[^"]{1,500}": ?\{"(?:dtype|shape))',
    re.DOTALL,
)
_PICTURE = re.compile(rb"<html>\s*<head>.{0,80}<title>GPU Memory Timeline HTML")


def known_mistake(head: bytes) -> str | None:
    """The rest of a sentence that begins with the file's name."""
    if pointer := _LFS.match(head):
        size = int(pointer[1])
        return f"is a Git LFS pointer to a file of {size:,} bytes; run git lfs pull to get the file"
    if _EVENT_ARRAY.match(head):
        return (
            "holds streamprof's events as one JSON array, but a log has one event a line; "
            "convert it with jq -c '.[]'"
        )
    if _WEIGHTS.match(head):
        return (
            "holds tensors, as a model checkpoint does, and no record of memory; "
            "record the script with streamprof run, or try it with streamprof fit"
        )
    if _PICTURE.match(head):
        return "holds only a picture of a memory timeline; export it again to a name in .json"
    return None
