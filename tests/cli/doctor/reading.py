def found(report, *levels):
    """The findings of these levels, by subject: the text and the remedy."""
    texts = {}
    for each in report["findings"]:
        if each["level"] in levels:
            earlier = texts.get(each["subject"], "")
            texts[each["subject"]] = f"{earlier} {each['text']} {each['remedy']}".strip()
    return texts


def failures(report):
    assert report["passed"] == (not found(report, "failure"))
    return found(report, "failure")
