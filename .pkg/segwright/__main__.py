from segwright.evaluate.app import app

app(prog_name="segwright")
