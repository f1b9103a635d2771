"""The magic and the widget. No other layer imports IPython or ipywidgets."""
