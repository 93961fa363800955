"""Pictures for people: PNG files that record how they were drawn, and the web page.

It imports anything but `run` and `commands`. Only `page` and `server` need gradio.
"""
