"""What rows mean with no options: ratings, returns, guests, and the fields of items."""

from collections import Counter

import numpy as np
import pytest

from shortlist_index.errors import InputError
from shortlist_models.data.event_weights import weighed
from shortlist_models.data.options import RatingScale
from tests.models.logs import pairs


def positives(dataset):
    is_positive = weighed(dataset.events, {}).is_positive()
    return [pair for pair, stands in zip(pairs(dataset), is_positive, strict=True) if stands]


def liked(dataset):
    return "".join(item for _, item in positives(dataset))


def rated(*ratings):
    rows = zip("abcdefghijklmnopqrstuvwxyz", ratings, strict=False)
    return "user,item,rating\n" + "".join(f"u,{item},{rating}\n" for item, rating in rows)


@pytest.mark.parametrize(
    ("ratings", "options", "items", "scale"),
    [
        ((3, 3.5, 5, 0.5, "", "NA"), {}, "bcef", RatingScale(5, 3.5)),
        ((0, 4, 4), {}, "bc", RatingScale(5, 3.5)),
        ((6, 7, 10), {}, "bc", RatingScale(10, 7)),
        ((69, 70), {}, "b", RatingScale(100, 70)),
        ((0, 0, 0, 5, 8), {}, "abce", RatingScale(10, 7, zero_is_unrated=True)),
        ((2, 3), {"min_rating": 3}, "b", RatingScale(5, 3)),
        ((4, 5), {"max_rating": 7}, "b", RatingScale(7, 4.9)),
        ((0, 0, 1), {"max_rating": 1}, "c", RatingScale(1, 0.7)),
        ((-1, 3, 9), {"rating_col": "nullif(rating, -1)"}, "ac", RatingScale(10, 7)),
        ((1, 5), {"rating_col": ""}, "ab", None),
        ((1, 1), {}, "ab", None),
        (("PG", "R"), {}, "ab", None),
    ],
)
def test_a_low_rating_is_seen_and_no_interest(read, ratings, options, items, scale):
    dataset, _ = read(rated(*ratings), **options)
    assert (liked(dataset), dataset.rating_scale) == (items, scale)
    assert len(dataset.events) == len(ratings)


@pytest.mark.parametrize(
    ("ratings", "options", "message"),
    [
        ((*[4] * 20, 55), {}, "line 22.*'55' is off the rating scale.*0 to 5.*--max-rating"),
        ((4, -1), {}, "line 3.*'-1' is off"),
        ((4, 7), {"max_rating": 5}, "line 3.*'7' is off"),
        ((4, 2, "good"), {}, "line 4.*'good' is not a number.*--rating-col"),
        ((4, 7), {"rating_col": "rating * 20"}, "line 3.*'7' is off"),
        ((0, 1), {}, "--max-rating 1"),
        ((4, 2), {"min_rating": 6}, "--min-rating 6 is off"),
        ((4, 2), {"max_rating": 0}, "--max-rating takes"),
    ],
)
def test_a_rating_off_the_scale_is_refused(read, ratings, options, message):
    with pytest.raises(InputError, match=message):
        read(rated(*ratings), **options)


def test_a_low_rating_cancels_earlier_ratings_and_never_a_purchase(read):
    rows = "a,rate,5 a,rate,1 b,rate,1 b,rate,5 c,buy, c,rate,1 d,buy,1"
    log = "user,item,type,rating\n" + "".join(f"u,{row}\n" for row in rows.split())
    assert liked(read(log)[0]) == "bcd"
    assert liked(read("user,item,qty,rating\nu,a,2,1\nu,b,,1\nu,c,,4\n")[0]) == "ac"


def test_an_items_average_is_its_field_and_no_rating(read):
    rows = [f"u{n},{item},{mean}\n" for n in range(4) for item, mean in (("a", 2.3), ("b", 4.6))]
    dataset, report = read("user,item,rating\n" + "".join(rows))
    assert (liked(dataset), report.ratings) == ("ab" * 4, None)
    assert dataset.items["rating"].to_pylist() == [2.3, 4.6]
    assert "--rating-col" in report.advice[0]
    assert liked(read("user,item,rating\n" + "".join(rows), rating_col="rating")[0]) == "b" * 4


@pytest.mark.parametrize("seed", range(3))
def test_a_purchase_stands_while_any_of_it_remains(read, seed):
    rng = np.random.default_rng(seed)
    cells = ([*"abcd"], [*"wxyz"], [1, 2, 6, 6, -1, -2, -9])
    rows = list(zip(*(rng.choice(values, 300).tolist() for values in cells), strict=True))
    log = "user,item,Quantity,Price\n" + "".join(f"{u},{i},{n},1.5\n" for u, i, n in rows)
    dataset, report = read(log, value_col="Quantity * Price")

    units = {row[:2]: [] for row in rows}  # One entry for each unit: the line that bought it.
    for line, (user, item, quantity) in enumerate(rows):
        held = units[user, item]
        held[:] = held + [line] * quantity if quantity > 0 else held[:quantity]
    assert Counter(positives(dataset)) == +Counter({key: len({*v}) for key, v in units.items()})
    assert report.events == report.rows_read == len(rows)
    assert np.nansum(dataset.events.value) == 1.5 * sum(row[2] for row in rows)


@pytest.mark.parametrize("returned", ["-1.200", "(1.200)", "1.200-"])
def test_a_return_may_be_written_as_a_ledger_does(read, returned):
    log = f"user;item;qty\nu;a;1200\nu;a;{returned}\nu;b;0,5\n"
    dataset, _ = read(log, value_col="qty * 2")
    assert (liked(dataset), dataset.events.value.tolist()) == ("b", [2400, -2400, 1])


def test_a_refund_goes_by_its_quantity_and_a_cancellation_is_whole(read):
    rows = "a,buy,3 a,refund,1 b,buy,3 b,refund,3 c,buy,3 c,cancel,1 d,buy,3 d,refund,"
    log = "user,item,type,qty\n" + "".join(f"u,{row}\n" for row in rows.split())
    assert liked(read(log)[0]) == "a"


@pytest.mark.parametrize(
    ("done", "undone"),
    [
        ("order_placed", "ORDER_CANCELLED"),
        ("Placed Order", "Refunded Order"),
        ("purchase", "purchase-canceled"),
        ("bought", "Product Returned"),
        ("Added to Cart", "removed_from_cart"),
        ("addToBag", "bag_remove"),
    ],
)
def test_a_type_means_the_same_in_any_usual_wording(read, done, undone):
    dataset, report = read(f"user,item,type\nu,a,{done}\nu,a,{undone}\nu,b,{done}\n")
    assert liked(dataset) == "b"
    assert report.meanings[done.lower()] == (3 if "add" in done.lower() else 5)


def test_a_guests_order_is_one_visit(read):
    rows = "1,x,1,\n1,y,1,NULL\n1,z,1,#REF!\n2,x,1,guest\nC3,x,-1,\n4,y,1,7\n"
    log = "InvoiceNo,StockCode,Quantity,CustomerID\n" + rows
    dataset, report = read(log)
    assert dataset.users["id"].to_pylist() == ["7"]
    assert dataset.events.user.tolist() == [0, 1, 1, 1, 2]
    assert (report.anonymous_sessions, report.skipped) == (2, {"no user": 1})
    assert read(log, users="id\nguest\n")[0].users["id"].to_pylist() == ["guest", "7"]


@pytest.mark.parametrize(("orders", "users"), [(9, ["0", "7"]), (10, ["7"])])
def test_a_customer_0_who_dwarfs_all_others_is_the_guests(read, orders, users):
    log = "order_id,customer_id,sku\n99,7,x\n" + "".join(f"{n},0,x\n" for n in range(orders))
    assert read(log)[0].users["id"].to_pylist() == users


def test_columns_that_follow_the_item_become_its_fields(read):
    rows = [
        f"u{n},{item},{title},{price},{'UK' if n else 'FR'},{n % 3}\n"
        for n in range(8)
        for item, title, price in (("x", "Hat", 2.5), ("y", "Mug", 4))
    ]
    log = "user,item,Description,Price,Country,Till\n" + "".join(rows)
    log += "u1,x,Hat,3,UK,1\nu9,x,damaged,0,UK,1\n"
    assert read(log)[0].items.to_pylist() == [
        {"id": "x", "Description": "Hat", "Price": 3},
        {"id": "y", "Description": "Mug", "Price": 4},
    ]
    assert read(log, item_fields=())[0].items.column_names == ["id"]
    dataset, report = read(log + "u8,y,Mug,ask,UK,1\n")
    assert dataset.items.column_names == ["id", "Description"]
    assert "line 20" in report.advice[0]


def test_a_regular_customers_details_do_not_become_an_items(read):
    log = "user,item,email\n" + "a,x,a@example.com\nb,y,b@example.com\n" * 10
    assert read(log)[0].items.column_names == ["id"]
