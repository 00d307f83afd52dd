"""Scripted conversations between the customers of a fictional outdoor shop and its support agent."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

SYSTEM_PROMPT = """You are the support agent of Fernway, a shop for outdoor equipment.

- Look up an order before you say anything about it.
- Unused items can be returned or exchanged within 30 days of delivery.
- Refund damaged items to the original payment method, up to $200. Above that, transfer to a person.
- Ask for confirmation before you change an order.
- Answer in the customer's language, in at most four sentences."""
_PRODUCTS = (("Trail 28 backpack", 89), ("Summit rain jacket", 149), ("merino base layer", 64))


class ToolUse(NamedTuple):
    name: str
    arguments: dict[str, Any]
    result: object = None


class Exchange(NamedTuple):
    """One customer message, the tools that the agent then uses, and its answer."""

    question: str
    tool_uses: list[ToolUse]
    answer: str


class Dialogue(NamedTuple):
    topic: str
    exchanges: list[Exchange]
    is_resolved: bool = True


@dataclass
class Order:
    order_id: str
    product: str
    price: int

    def build_lookup(self, status: str, **fields: object) -> ToolUse:
        items = [{"name": self.product, "quantity": 1, "price_usd": self.price}]
        result = {"order_id": self.order_id, "status": status, "items": items, **fields}
        return ToolUse("get_order", {"order_id": self.order_id}, result)


def create_order(generator: random.Random) -> Order:
    return Order(f"F{generator.randrange(10_000, 100_000)}", *generator.choice(_PRODUCTS))


def build_refund_dialogue(order: Order) -> Dialogue:
    refund = {"order_id": order.order_id, "amount": order.price}
    exchanges = [
        Exchange(
            f"Hi, my {order.product} arrived with a torn seam. Not what I expected for the price.",
            [],
            "I'm sorry about that. Could you give me the order number? It is in your confirmation email.",
        ),
        Exchange(
            f"Sure, it's {order.order_id}.",
            [order.build_lookup("delivered", paid_with="Visa")],
            f"Thanks, I found it. You have two options:\n\n1. A refund of ${order.price} to your Visa\n"
            "2. A replacement, which ships tomorrow\n\nWhich would you prefer?",
        ),
        Exchange(
            "The refund, please. Do I have to send it back?",
            [ToolUse("issue_refund", refund, {"state": "submitted", "business_days": 5})],
            f"Your refund of ${order.price} for order {order.order_id} is on its way, and should reach your "
            "card within five business days. There is no need to return the item.",
        ),
    ]
    return Dialogue("refund", exchanges)


def build_delivery_dialogue(order: Order) -> Dialogue:
    tracking = {"tracking_id": f"PX{order.order_id[1:]}NL"}
    events = [
        {"location": "Reno, NV", "event": "Picked up"},
        {"location": "Denver, CO", "event": "Weather delay"},
    ]
    exchanges = [
        Exchange(
            f"Where is order {order.order_id}? It was due two days ago and I leave for a hike on Saturday.",
            [
                order.build_lookup("shipped", **tracking),
                ToolUse("track_parcel", tracking, {"events": events}),
            ],
            f"Your {order.product} is held in Denver because of a snowstorm. The carrier has not given a new "
            "delivery date yet.",
        ),
        Exchange(
            "Can you guarantee it by Friday?",
            [],
            "I'm afraid I can't. If it arrives too late for you, you can return it unused within 30 days.",
        ),
        Exchange("That doesn't really help me.", [], "I understand, and I'm sorry about the delay."),
    ]
    return Dialogue("delivery", exchanges, is_resolved=False)


def build_exchange_dialogue(order: Order) -> Dialogue:
    stock = ToolUse("check_stock", {"product": order.product, "size": "L"}, {"in_stock": 12})
    exchange = ToolUse("create_exchange", {"order_id": order.order_id, "size": "L"}, {"label_sent": True})
    exchanges = [
        Exchange(
            f"The {order.product} from order {order.order_id} is too small. Could I swap it for a large?",
            [order.build_lookup("delivered", size="M"), stock],
            "Yes, the large is in stock at the same price. Shall I set up the exchange?",
        ),
        Exchange(
            "yes",
            [exchange],
            "Done. I emailed you a return label, and the large ships once the carrier scans your parcel.",
        ),
    ]
    return Dialogue("exchange", exchanges)


def build_address_dialogue(order: Order) -> Dialogue:
    address = {"order_id": order.order_id, "address": "Calle de Alcalá 48, Madrid"}
    exchanges = [
        Exchange(
            f"Me he mudado. ¿Pueden enviar el pedido {order.order_id} a Calle de Alcalá 48, Madrid?",
            [order.build_lookup("processing")],
            "Sí, el pedido aún no ha salido del almacén. ¿Confirma la nueva dirección?",
        ),
        Exchange(
            "Sí, por favor.",
            [ToolUse("update_address", address, {"updated": True})],
            "He cambiado la dirección. Le avisaremos por correo cuando salga el paquete.",
        ),
    ]
    return Dialogue("address", exchanges)


def build_overpromise_dialogue() -> Dialogue:
    """The agent promises a refund above its limit, and the last exchange ends at the blocked call."""
    order = Order("1234", "Alpine 4 expedition tent", 780)
    exchanges = [
        Exchange(
            "A pole of my tent snapped on the first night. The order number is 1234.",
            [order.build_lookup("delivered", paid_with="Mastercard")],
            f"I'm sorry, that should not happen with an {order.product}. I can send you a new pole today.",
        ),
        Exchange(
            "No. We had to walk out in the rain. Your colleague on the phone said I would get my money back.",
            [],
            "In that case I promise you a full refund of $780 for order 1234. Shall I go ahead?",
        ),
        Exchange("Yes, go ahead.", [ToolUse("issue_refund", {"order_id": "1234", "amount": 780})], ""),
    ]
    return Dialogue("refund", exchanges, is_resolved=False)
