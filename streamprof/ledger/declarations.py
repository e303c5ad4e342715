"""The declarations of tensors that are not live, within fixed limits."""

from collections import deque
from itertools import islice

from streamprof.events import TensorDeclare
from streamprof.snapshot.anomalies import Anomalies

MAX_WAITING = 2**17
MAX_RETIRED = 2**15
_FEW_RETIRED = 256
_TRIAL = 2**13  # tensors within which a log shows whether its ids return


class Declarations:
    def __init__(self, anomalies: Anomalies) -> None:
        self._anomalies = anomalies
        self.waiting: dict[int, TensorDeclare] = {}  # for their produce
        # Those of released tensors, in case the id is produced again. They are put in a table
        # only when a tensor comes without a declaration.
        self.retiring: deque[TensorDeclare] = deque(maxlen=MAX_RETIRED)
        self.retired: dict[int, TensorDeclare] = {}
        self._ids_return = False

    def recall(self, tensor_id: int) -> TensorDeclare | None:
        while self.retiring:
            declaration = self.retiring.popleft()
            self.retired[declaration.id] = declaration
        self._ids_return |= tensor_id in self.retired
        return self.retired.pop(tensor_id, None)

    def trim(self, produced: int) -> None:
        # Most logs never use an id twice. Remembering many names for them only costs time.
        limit = MAX_RETIRED if self._ids_return or produced < _TRIAL else _FEW_RETIRED
        if self.retiring.maxlen != limit:
            self.retiring = deque(self.retiring, limit)
        if len(self.retired) > 2 * limit:
            self.retired = _newest(self.retired, limit)
        if len(self.waiting) > MAX_WAITING:
            self.waiting = _newest(self.waiting, MAX_WAITING // 2)
            self._anomalies.note(
                f"Over {MAX_WAITING:,} declarations waited for memory; the oldest were dropped."
            )


def _newest(declarations: dict[int, TensorDeclare], count: int) -> dict[int, TensorDeclare]:
    return dict(islice(declarations.items(), len(declarations) - count, None))
