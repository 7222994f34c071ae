import fastbatch as fb


def test_report_figures():
    figures = fb.report([2, 2, 10, 30], 2, max_length=10).to_dict()
    assert (figures["rows"], figures["tokens"], figures["cut_rows"], figures["cut_tokens"]) == (4, 24, 1, 20)
    fixed, uniform = figures["strategies"]["fixed"], figures["strategies"]["uniform"]
    assert (fixed["tokens"], fixed["padding"], uniform["tokens"], uniform["against_fixed"]) == (40, 0.4, 24, 0.6)


def test_its_lines_name_every_strategy_but_the_default():
    code = {name: figures["code"] for name, figures in fb.report([2, 2, 10, 30], 2).to_dict()["strategies"].items()}
    assert (code["unpadded"], code["uniform"]) == ("fb.attach(trainer)", 'fb.attach(trainer, strategy="uniform")')
