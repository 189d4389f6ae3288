"""What a method is, and the three compiled shapes that methods take.

`declaration` and `settings` describe a method to the commands, the sweeps and the reports. The
shapes are a fixed number of steps (`fixed_steps`), a search with early exit (`search`), and a sum
over variants of an image (`variants`).
"""
