import random

import pytest

from veil.app import open_runtime
from veil.core.errors import UsageError
from veil.core.messages import user_message
from veil.core.sessions import SessionInfo

TEXTS = {
    "code": "Set reconnectTimeout in src/net_io.py to 100%",
    "chinese": "修复了数据库连接的问题",
    "japanese": "データベースの接続を直した",
    "thai": "แก้ไขการเชื่อมต่อฐานข้อมูล",
    "hindi": "डेटाबेस कनेक्शन ठीक किया",
    "european": "Die Straße zum CAFÉ, Ошибка",
}
FINDS = {
    "code": ["connectTime", "TIMEOUT set", "net_io", "io.py", "sr", "100%", "\uff53\uff52\uff43"],
    "chinese": ["数据库", "数据", "库", "问题 修复"],
    "japanese": ["ベース", "接続", "ﾍﾞｰｽ"],
    "thai": ["เชื่อมต่อ"],
    "hindi": ["कनेक्शन", "डेटा"],
    "european": ["strasse", "cafe", "cafe\u0301", "шибк"],
    None: ["数库", "timeout 数据", "t_meout", "%", '"', "NEAR(set src)", "set OR nothing", "rc", "s", "\0"],
}


async def check_search():
    async with open_runtime() as runtime:

        async def add(title, text):
            await runtime.sessions.add(SessionInfo(session_id="", cwd="/", title=title), [user_message(text)])

        async def found(words):
            return {match.title for match in await runtime.sessions.search(words)}

        for title, text in TEXTS.items():
            await add(title, text)
        for title, queries in FINDS.items():
            for words in queries:
                assert await found(words) == {title} - {None}, words
        assert (await runtime.sessions.search("数据"))[0].excerpt == TEXTS["chinese"]
        with pytest.raises(UsageError, match="at most 1,000"):
            await found("x" * 1001)

        dice = random.Random(0)
        texts = {"".join(dice.choices("qxz", k=9)) for _ in range(20)}
        for text in texts:
            await add(text, text)
        for words in ("".join(dice.choices("qxz", k=size)) for size in (3, 4, 5) * 10):
            assert await found(words) == {text for text in texts if words in text}


async def test_search_finds_parts_of_words_in_any_script():
    await check_search()
