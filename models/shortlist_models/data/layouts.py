"""The layouts of well-known exports, where the usual column names are not enough."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from shortlist_models.data.names import Role, plain


@dataclass(frozen=True)
class Layout:
    """What the columns of one product's export mean."""

    signature: str
    """The columns that give it away. Names are set apart by commas, here and below."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """The first of a role's columns that the file has is taken, unless an option names another."""
    zero_is_guest: bool = False
    has_sparse_orders: bool = False
    """Whether only an order's first line need say who placed it, and when."""
    comma_lists: str = ""
    """The columns that are lists with commas."""

    def applied_to(self, role: Role) -> Role:
        names = filter(None, self.roles.get(role.name, "").split(","))
        return replace(role, usual=[*({plain(name)} for name in names), *role.usual])


_GA4 = Layout(
    "event_name, user_pseudo_id",
    {
        "user": "user_id, user_pseudo_id",
        "visitor": "user_pseudo_id",
        "item": "items.item_id",
        "time": "event_timestamp",
    },
)
_SEGMENT_ROLES = {
    "user": "userId, anonymousId",
    "visitor": "anonymousId",
    "item": "properties.products.product_id, properties.product_id",
    "type": "event",
    "time": "timestamp, originalTimestamp",
}
_SHOPIFY_ORDERS = Layout(
    "Name, Lineitem quantity",
    {
        "user": "Email",
        "item": "Lineitem sku",
        "time": "Created at",
        "session": "Name",
        "status": "Financial Status",
    },
    has_sparse_orders=True,
)
_WOOCOMMERCE_ORDERS = Layout(
    "customer_id, date_created_gmt, line_items.product_id",
    {"item": "line_items.product_id", "time": "date_created_gmt", "session": "id"},
    zero_is_guest=True,
)
LOGS = (
    _GA4,
    *(
        Layout(f"event, {column}", _SEGMENT_ROLES)
        for column in ["anonymousId", "messageId", *_SEGMENT_ROLES["item"].split(",")]
    ),
    _SHOPIFY_ORDERS,
    _WOOCOMMERCE_ORDERS,
    Layout(
        "order_item_id, product_qty, date_created", zero_is_guest=True
    ),  # WooCommerce's lookup table.
)
ITEMS = (
    Layout("Handle, Option1 Value", {"item id": "Handle"}, comma_lists="Tags"),  # Shopify.
    Layout("Handle, Variant SKU", {"item id": "Handle"}, comma_lists="Tags"),
    Layout("URL handle", {"item id": "URL handle"}, comma_lists="Tags"),
    Layout("ID, SKU, Regular price", {"item id": "ID"}, comma_lists="Categories, Tags"),  # Woo.
)


def layout_of(header: Iterable[str], layouts: Iterable[Layout]) -> Layout:
    """The first that fits, or else one that changes nothing."""
    names = {*map(plain, header)}
    fitting = (one for one in layouts if {*map(plain, one.signature.split(","))} <= names)
    return next(fitting, Layout(""))
