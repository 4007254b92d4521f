"""The shop's own SQLite file, which is not the harness's store.

Whatever it is asked, it remedies only a customer's own orders, each in each way once, within the limit.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal

from pyharness import ToolError

from .contracts import Order, Remedy, Ticket

LIMIT = Decimal(500)  # for one customer's refunds and replacements in 30 days
POLICY = "For 30 days after delivery, a wrong or damaged item is refunded, replaced, or both."

SAMPLE = """
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE customers (id TEXT PRIMARY KEY, tier TEXT, staff_note TEXT);
CREATE TABLE orders (id TEXT PRIMARY KEY, customer TEXT, item TEXT, cents INTEGER, delivered TEXT);
CREATE TABLE remedies (
    order_id TEXT, kind TEXT, cents INTEGER, ticket TEXT, day TEXT DEFAULT CURRENT_DATE,
    PRIMARY KEY (order_id, kind));
CREATE TABLE tickets (id TEXT PRIMARY KEY, customer, session, message, status, reply, reason, priority);
CREATE INDEX orders_of_customer ON orders (customer);
CREATE INDEX remedies_of_ticket ON remedies (ticket);
CREATE INDEX tickets_of_customer ON tickets (customer);
CREATE INDEX tickets_by_status ON tickets (status);
INSERT INTO customers VALUES ('c-1', 'gold', 'returns a lot'), ('c-2', 'basic', '');
INSERT INTO orders VALUES
    ('1042', 'c-1', 'blue kettle', 7990, date('now', '-1 day')),
    ('1017', 'c-1', 'desk', 45000, date('now', '-9 days')),
    ('1003', 'c-1', 'laptop', 120000, date('now', '-20 days')),
    ('0900', 'c-1', 'lamp', 3500, date('now', '-200 days')),
    ('2001', 'c-2', 'telescope', 24000, date('now', '-2 days'));
COMMIT;
"""
ORDERS = """
SELECT id, item, cents, delivered,
    recent AND (id, 'refund') NOT IN (SELECT order_id, kind FROM remedies) AS can_refund,
    recent AND (id, 'replacement') NOT IN (SELECT order_id, kind FROM remedies) AS can_replace
FROM (SELECT *, coalesce(delivered >= date('now', '-30 days'), 0) AS recent FROM orders WHERE customer = ?)
ORDER BY delivered DESC
"""
GIVEN = """
SELECT coalesce(sum(remedies.cents), 0) FROM remedies JOIN orders ON id = order_id
WHERE customer = ? AND day >= date('now', '-30 days')
"""


def money(cents: int) -> Decimal:
    return Decimal(cents).scaleb(-2)


class Shop:
    """A new file is filled with sample orders. Calls block, and each has its own connection."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch(mode=0o600)
        with self.connect() as db:
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                db.executescript(SAMPLE)

    @contextmanager
    def connect(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.path, timeout=8)) as db, db:
            db.row_factory = sqlite3.Row
            yield db

    def rows(self, query: str, *values: str) -> list[sqlite3.Row]:
        with self.connect() as db:
            return db.execute(query, values).fetchall()

    def save(self, ticket: Ticket) -> None:
        """A ticket that is answered or escalated stays so."""
        self.rows(
            """INSERT INTO tickets VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
            (status, reply, reason, priority) = (?5, ?6, ?7, ?8) WHERE status IN ('open', 'waiting')""",
            *ticket.model_dump().values(),
        )

    def tickets(self, column: Literal["id", "customer", "status"], value: str) -> list[Ticket]:
        """Newest first."""
        query = f"SELECT * FROM tickets WHERE {column} = ? ORDER BY rowid DESC"
        return [Ticket(**row) for row in self.rows(query, value)]

    def remedies(self, ticket: str) -> list[Remedy]:
        rows = self.rows("SELECT kind, order_id, cents FROM remedies WHERE ticket = ?", ticket)
        return [Remedy(kind=kind, order_id=order, worth=money(cents)) for kind, order, cents in rows]


@dataclass(frozen=True)
class Account:
    """The shop as one customer has it. Tools get this as `ctx.deps`, so no model can name a customer."""

    shop: Shop
    customer: str

    def profile(self) -> dict[str, str]:
        rows = self.shop.rows("SELECT * FROM customers WHERE id = ?", self.customer)
        return dict(rows[0]) if rows else {}

    def orders(self) -> list[Order]:
        rows = [dict(row) for row in self.shop.rows(ORDERS, self.customer)]
        return [Order(total=money(row.pop("cents")), **row) for row in rows]

    def order(self, order_id: str) -> Order:
        for order in self.orders():
            if order.id == order_id:
                return order
        raise ToolError(f"this customer has no order {order_id}")

    def allowance(self) -> Decimal:
        return LIMIT - money(self.shop.rows(GIVEN, self.customer)[0][0])

    def give(self, remedy: Remedy, ticket: str) -> None:
        with self.shop.connect() as db:
            db.execute("BEGIN IMMEDIATE")  # an approval can take a day, so check again, under the lock
            order = self.order(remedy.order_id)
            allowed = order.can_refund if remedy.kind == "refund" else order.can_replace
            if not allowed or not 0 < remedy.worth <= min(order.total, self.allowance()):
                raise ToolError(f"the shop refuses a {remedy.kind} of {remedy.worth} for order {order.id}")
            values = order.id, remedy.kind, int(remedy.worth * 100), ticket
            db.execute("INSERT INTO remedies (order_id, kind, cents, ticket) VALUES (?, ?, ?, ?)", values)
