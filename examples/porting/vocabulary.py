"""An embedding for a new vocabulary: each word keeps its row, and new words start from `fill`."""

import ckpt


def grow(src, dst, key, old_words, new_words, fill=0):
    old_rows = {word: row for row, word in enumerate(old_words)}
    rows = [old_rows.get(word, -1) for word in new_words]
    with ckpt.open(src) as c:
        return ckpt.save(dst, c.take(key, rows, fill))
