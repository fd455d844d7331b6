"""Record how a production router, Granite 3.1 1B's, treats prose, code and records."""

import argparse

from record import save

from workbench import step35

argparse.ArgumentParser(description=__doc__).parse_args()
routes = step35.survey_routes("ibm-granite/granite-3.1-1b-a400m-instruct", window=512, windows=4)
save(routes.table().assign(protocol=repr(routes)), "granite-routing")
save(routes.experts(), "granite-experts")
