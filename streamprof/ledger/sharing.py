"""Which tensors own their memory, and when the last holder of shared memory lets go."""

from streamprof.ledger.extent import ADDRESS_LIMIT, extent_of
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot.anomalies import Anomalies


class Sharing:
    def __init__(self, tensors: dict[int, Tensor], anomalies: Anomalies) -> None:
        self._tensors = tensors
        self._anomalies = anomalies
        self.orphans: dict[int, Tensor] = {}  # released, but kept by a view; by serial

    def place(self, tensor: Tensor) -> bool:
        """Works out a tensor's extent and owner, and says whether it adds bytes."""
        event = tensor.event
        if (
            event.size is not None
            and event.addr is not None
            and event.addr < ADDRESS_LIMIT
            and event.strides is None
            and event.base is None
            and event.only is None
        ):
            return True
        address, size = extent_of(event, self._anomalies)
        tensor.address = None if event.only == "count" else address
        tensor.size = size or 0
        base = None if event.base is None else self._tensors.get(event.base)
        if base is not None and base is not tensor:
            owner = tensor.owner = base.owner or base
            owner.holders = (owner.holders or 1) + 1
            tensor.account = owner.account
        elif event.only != "draw":
            if event.base is not None:
                self._anomalies.repaired(
                    "unknown_base", "a view named no live base and was counted as its own memory"
                )
            elif size is None:
                self._anomalies.repaired(
                    "unknown_size",
                    "a tensor had no size, nor a known dtype and a shape, and counts as 0 bytes",
                    incomplete=True,
                )
            if tensor.address is None:
                tensor.device.unplaced.append(tensor)
            return True
        tensor.holders, tensor.counted = 1, False
        if tensor.address is not None:
            tensor.device.views[tensor.serial] = tensor
        return False

    def let_go(self, holder: Tensor, t: int) -> Tensor | None:
        """Takes one holder off shared memory. Returns its owner if that frees it."""
        if holder.device.views.pop(holder.serial, None):
            holder.device.finished.append(holder)
            holder.device.boxes += (holder.address or 0, holder.size, holder.event.t, t)
        owner = holder.owner or holder
        owner.holders -= 1
        if not owner.counted:
            return None
        if owner.holders == 0:
            self.orphans.pop(owner.serial, None)
            return owner
        if holder is owner:
            self.orphans[owner.serial] = owner
        return None
