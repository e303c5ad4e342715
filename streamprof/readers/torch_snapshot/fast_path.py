"""Turns a run of records into rows with one regular expression and NumPy, not opcode by opcode.

It takes only records that the general loop would read in the same way, leaves the memo as that
loop would, and stops in front of the first record that it is unsure of.
"""

from collections.abc import Mapping, Sequence
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamprof.events import Frame
from streamprof.readers.torch_snapshot import tokens
from streamprof.readers.torch_snapshot.layout import LIST_ITEMS, Column, Layout
from streamprof.readers.torch_snapshot.memo import CONTAINER, NOTHING, Codes, Memo
from streamprof.readers.torch_snapshot.rows import MISSING, NUMBERS, OBJECTS, ROW, RowStore

_SMALLEST_WINDOW = 2**14
_LARGEST_WINDOW = 2**19
_WORTHWHILE_RUN = 4  # fewer records are read faster by the general loop
_LONGEST_PAUSE = 256
_MAX_UNREAD_VALUES = 100_000  # of fields that no row keeps, such as compile_context

_UNSURE = -(2**31)
_MEMOIZE = 0x94
_PAIR = tokens.pattern(tokens.PAIR)
_ITEM = tokens.pattern(tokens.REFERENCE + b"|" + tokens.INTEGER)

Groups = Sequence[Sequence[bytes]]
Flags = NDArray[np.bool_]


class KnownStack(NamedTuple):
    """What the general loop made of the bytes of a list of frames."""

    code: int
    memoised: bytes  # the codes that its items add to the memo


class _Put(NamedTuple):
    """One place in a record where the memo may grow, for all the records of a run."""

    sources: Sequence[bytes]
    codes: Codes
    memoised_after: Sequence[bytes] = ()


class FastPath:
    def __init__(self, memo: Memo, rows: RowStore, stacks: Mapping[bytes, KnownStack]) -> None:
        self._known_stacks = stacks
        self._memo = memo
        self._rows = rows
        self._layout = Layout(memo)
        self._codes: dict[str, tokens.BoundedCache[int]] = {}  # of inline values, for each key
        self._window = _SMALLEST_WINDOW
        self._unread_values = 0
        self._lessons = 0
        self._short_runs = 0
        self._pause = 0
        self.hits = 0

    def take(self, data: bytes, position: int) -> int:
        """Stores the records that begin at `position`, and returns where it stopped."""
        if self._pause:
            self._pause -= 1
            return position
        if not self._fits(data, position):
            return position
        limit = min(position + self._window, len(data))
        pattern = self._layout.pattern
        matches = pattern.findall(data, position, limit)
        end = limit - len(matches.pop()[-1])
        count = self._store(list(zip(*matches, strict=True))) if matches else 0
        if count == len(matches):
            self._window = min(self._window + end - position, _LARGEST_WINDOW)
        else:
            end = next(islice(pattern.finditer(data, position, limit), count, None)).start()
            # What was matched beyond a doubtful record is lost, so look less far next time.
            self._window = max(end - position, _SMALLEST_WINDOW)
        self.hits += count
        self._short_runs = 0 if count >= _WORTHWHILE_RUN else self._short_runs + 1
        self._pause = min(self._short_runs // 8, _LONGEST_PAUSE)
        return end

    def _fits(self, data: bytes, position: int) -> bool:
        first = self._layout.pattern.match(data, position, position + _SMALLEST_WINDOW)
        if first and first.lastindex != first.re.groups:
            return True
        # Compiling is slow, so a file whose records never settle gets few lessons.
        if self._lessons > 64 + self._rows.count // 2000:
            return False
        learned = self._layout.learn(data, position)
        self._lessons += learned
        return learned

    def _store(self, groups: Groups) -> int:
        count = len(groups[0])
        table = np.zeros(count, ROW)
        for key in NUMBERS:
            table[key] = MISSING
        unsure = np.zeros(count, np.bool_)
        own_codes = ~np.arange(self._rows.count, self._rows.count + count, dtype=np.int32)
        puts: list[_Put] = []
        references: list[tuple[str, Flags, NDArray[np.int64]]] = []
        for column in self._layout.columns:
            codes = own_codes
            memoised: list[bytes] = []
            for put in column.key_puts:
                key_codes = np.full(count, self._memo.intern(column.key), np.int32)
                puts.append(_Put(groups[put], key_codes))
            if column.key in NUMBERS and column.head is not None:
                table[column.key] = tokens.numbers(groups[column.head])
            elif column.key is not None and column.head is not None:
                opcodes, slots = tokens.opcodes_and_slots(groups[column.head])
                cites = (opcodes == ord("h")) | (opcodes == ord("j"))
                codes = self._inline_codes(column, groups, opcodes, cites)
                if column.key == "frames" and column.items is not None and len(column.puts) == 1:
                    memoised = self._recall_stacks(groups[column.items], codes)
                    if column.puts[0] > column.items:  # the list is memoised after its frames
                        puts.append(_Put([b""] * count, codes, memoised))
                        memoised = []
                unsure |= codes == _UNSURE
                references.append((column.key, cites, slots))
                if column.key in OBJECTS:
                    table[column.key] = codes
            puts += [_Put(groups[put], codes, memoised) for put in column.puts]

        new_codes, first_slots = self._new_slots(puts, unsure)
        for key, cites, slots in references:
            unsure |= cites & (slots >= first_slots[:-1])
            if key in OBJECTS:
                sure = cites & ~unsure
                table[key][sure] = self._resolve(slots[sure], new_codes)
                unsure |= (table[key] < 0) | (table[key] == CONTAINER)
        if unsure.any():
            count = int(unsure.argmax())
        self._memo.extend(new_codes[: first_slots[count] - first_slots[0]].tobytes())
        self._rows.add_table(table[:count])
        return count

    def _recall_stacks(self, sources: Sequence[bytes], codes: Codes) -> list[bytes]:
        """Fills in stacks that spell their frames out, and returns what each one memoises."""
        places = np.flatnonzero(codes == _UNSURE).tolist()
        memoised = [b""] * len(sources) if places else []
        for place in places:
            known = self._known_stacks.get(sources[place])
            if known is None:
                break
            codes[place], memoised[place] = known
        return memoised

    def _new_slots(self, puts: list[_Put], unsure: Flags) -> tuple[Codes, NDArray[np.int64]]:
        """What the records add to the memo, and each one's first slot, with one to spare."""
        shape = (len(unsure), len(puts))
        opcodes, stated = np.empty(shape, np.uint8), np.empty(shape, np.int64)
        codes, following = np.empty(shape, np.int32), np.zeros(shape, np.int64)
        memoised = b""
        for place, put in enumerate(puts):
            opcodes[:, place], stated[:, place] = tokens.opcodes_and_slots(put.sources)
            codes[:, place] = put.codes
            if put.memoised_after:
                following[:, place] = [len(each) // codes.itemsize for each in put.memoised_after]
                memoised = b"".join(put.memoised_after)
        filled = opcodes != 0
        counts, first = filled + following, len(self._memo)
        places = np.cumsum(counts).reshape(shape) - counts
        unsure |= (filled & (codes == NOTHING)).any(axis=1)
        unsure |= (filled & (opcodes != _MEMOIZE) & (stated != first + places)).any(axis=1)
        new_codes = np.empty(counts.sum(), np.int32)
        inside_stacks = np.ones(len(new_codes), np.bool_)
        inside_stacks[places[filled]] = False
        new_codes[~inside_stacks] = codes[filled]
        new_codes[inside_stacks] = np.frombuffer(memoised, np.int32)
        return new_codes, first + np.concatenate(([0], np.cumsum(counts.sum(axis=1))))

    def _resolve(self, slots: NDArray[np.int64], new_codes: Codes) -> Codes:
        codes = np.empty(len(slots), np.int32)
        new = slots >= len(self._memo)
        codes[new] = new_codes[slots[new] - len(self._memo)]
        codes[~new] = self._memo.codes(slots[~new])
        return codes

    def _inline_codes(
        self, column: Column, groups: Groups, opcodes: NDArray[np.uint8], cites: Flags
    ) -> Codes:
        """The code of each value that is spelled out, and NOTHING for the others."""
        codes = np.zeros(len(opcodes), np.int32)
        is_list = opcodes == ord("]")
        for group, wanted in ((column.head, ~(cites | is_list)), (column.items, is_list)):
            wanted &= opcodes != 0
            if group is not None and wanted.any():
                codes[wanted] = self._look_up(column.key or "", groups[group], wanted)
        return codes

    def _look_up(self, key: str, sources: Sequence[bytes], wanted: Flags) -> Codes:
        cache = self._codes.setdefault(key, tokens.BoundedCache())
        codes = np.fromiter(map(cache.get, sources, repeat(_UNSURE)), np.int32, len(sources))
        for place in np.flatnonzero(wanted & (codes == _UNSURE)).tolist():
            source = sources[place]
            code = cache.get(source)
            if code is None:
                code = self._code(key, source)
                if code == _UNSURE:
                    break
                cache.add(source, code)
            codes[place] = code
        return codes[wanted]

    def _code(self, key: str, source: bytes) -> int:
        """Interns the value of one token, or of a list's items."""
        memo = self._memo
        if text := tokens.text_header(source, 0):
            self._unread_values += key not in OBJECTS
            if key not in OBJECTS and self._unread_values > _MAX_UNREAD_VALUES:
                return memo.intern("")
            return memo.intern(tokens.decode_text(source[len(text[0]) :]))
        if not _PAIR.fullmatch(source) and not LIST_ITEMS.fullmatch(source):
            return _UNSURE if source[:1] == b"(" else NOTHING
        items = []
        for token in _ITEM.findall(source):
            value = tokens.number(token)
            if token[:1] in b"hj":
                if value >= len(memo):
                    return _UNSURE
                value = memo.get(value)
            items.append(value)
        allowed = {Frame} if key == "frames" else {Frame, str, int}
        return memo.intern(tuple(items)) if {*map(type, items)} <= allowed else _UNSURE
