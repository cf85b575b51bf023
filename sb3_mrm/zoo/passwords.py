"""Keeps database passwords out of URLs, so that whatever prints or saves a URL cannot leak one."""

import re
from typing import Any
from urllib.parse import unquote

from sb3_mrm.errors import Location
from sb3_mrm.extras import require

_IN_LOGIN = re.compile(r"(://[^:/\s]*):(.*)(?=@)")
_IN_QUERY = re.compile(r"(?<=[?&])password=([^&]*)&?")


def without_password(text: str) -> str:
    """``text`` with the password of a URL in it cut out."""
    return _IN_LOGIN.sub(r"\1", _IN_QUERY.sub("", text))


def hide_password(argument: str) -> str:
    """Cut the password out of a database URL, and supply it whenever this process connects there."""
    typed = _IN_QUERY.search(argument) or _IN_LOGIN.search(argument)
    url = re.search(r"[\w+]+://.*", without_password(argument))
    if typed is None or url is None or url[0].startswith("http"):
        return argument
    sqlalchemy = require("sqlalchemy", "zoo")
    try:
        login = sqlalchemy.make_url(url[0]).translate_connect_args(username="user", database=None)
    except (ValueError, sqlalchemy.exc.ArgumentError):
        raise Location(url[0]).error("expected a URL such as postgresql://USER@HOST:PORT/DATABASE.") from None

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "do_connect")
    def supply(dialect: Any, record: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        if login.items() <= keywords.items():
            keywords["password"] = unquote(typed.groups()[-1])

    return without_password(argument)
