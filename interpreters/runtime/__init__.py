"""The blocking and async runtimes, and how one is opened or resumed."""
