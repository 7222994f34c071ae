def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="write what is measured to bench/results.json")
