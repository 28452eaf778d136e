"""What a provider refused stays in the conversation, where it would fail every later request too.

So a later turn that is refused tries once more without it. It is not dropped at once, since the cause may
have been a setting, and the next message may be no more than "try again".
"""

from collections.abc import Iterator

from conjure.kernel import events as ev
from conjure.kernel.rules.transaction import Transaction
from conjure.kernel.state import Conversation, MailItem, ModelReply


def try_without_refused(tx: Transaction, address: str) -> bool:
    """Whether there is a shorter request to try. If that was this one, what it left out comes back."""
    talk = tx.d.conversations[address]
    # An answer to a request that the model never saw would be no answer.
    suspects = [key for key in _never_accepted(talk) if key not in tx.d.agents[address].serving]
    if more := [key for key in suspects if key not in talk.withheld]:
        tx.emit(ev.Withheld(address, (*talk.withheld, *more)))
    elif suspects:
        tx.emit(ev.Withheld(address, tuple(key for key in talk.withheld if key not in suspects)))
    return bool(more)


def _never_accepted(talk: Conversation) -> Iterator[str]:
    """The mail and tool results of earlier turns that came after the provider's last reply."""
    is_earlier = False
    for item in reversed(talk.between(talk.first)):
        if isinstance(item, ModelReply) and item.call:
            yield from item.tool_calls if is_earlier else ()
            return
        if isinstance(item, MailItem):
            yield from item.mail if is_earlier else ()
            is_earlier |= not item.joined
