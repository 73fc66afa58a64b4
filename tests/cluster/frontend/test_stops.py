from hypothesis import given, strategies

from paceline.frontend.reply.stops import StopScanner

words = strategies.text("abc", min_size=1, max_size=4)


@given(strategies.lists(words), strategies.lists(words, max_size=3))
def test_streaming_equals_searching_the_whole_text(pieces, stops):
    scanner, sent, text = StopScanner(stops), "", ""
    for piece in pieces:
        sent, text = sent + scanner.feed(piece), text + piece
        if found := [text.index(stop) for stop in stops if stop in text]:
            assert (text.index(scanner.found), sent) == (min(found), text[: min(found)])
            return
        assert sent + scanner.held == text
        assert not scanner.held or any(stop.startswith(scanner.held) for stop in stops)
