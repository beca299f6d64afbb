"""A save by all the ranks of a group, each of which writes a shard."""

# Both load with the call, since a fork during an import in the background would hang the child.
from ckpt.saving.ranks.local_state import LocalState as LocalState
from ckpt.saving.ranks.rank_saving import RankSaving as RankSaving
