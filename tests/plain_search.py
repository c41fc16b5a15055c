"""A query's match by brute force, for words that are spelled as some item has them."""

from shortlist_index.text.words import forms_of, indexed_words


def plain_match(items, fields, words):
    """For each matching item a key, which is lower for a better match; and the items that hold
    the words as typed. `items` maps anything to attributes, and the first field is the title.
    """

    def words_in(item, names):
        cells = [item.get(name) or [] for name in names]
        texts = [text for cell in cells for text in ([cell] if isinstance(cell, str) else cell)]
        return indexed_words(" ".join(texts))

    def held(own, may_complete=True):
        completes = may_complete and any(word.startswith(words[-1]) for word in own)
        return {w for w in words if own & {*forms_of(w)} or (w == words[-1] and completes)}

    anywhere = {key: words_in(item, fields) for key, item in items.items()}
    found = {key: held(own) for key, own in anywhere.items()}
    most = max(map(len, found.values()))
    by_rarity = sorted(words, key=lambda word: sum(word in own for own in found.values()))
    ranks = {
        key: (
            -len(own),
            *(word not in own for word in by_rarity),
            -len(held(words_in(items[key], fields[:1]))),
            words[-1] not in held(anywhere[key], may_complete=False),
        )
        for key, own in found.items()
        if own and 2 * len(own) >= most
    }
    return ranks, {key for key, own in anywhere.items() if own >= {*words}}
