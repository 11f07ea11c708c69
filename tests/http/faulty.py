"""The `logitd` command with two planted faults, each set off by a prompt of one token."""

BREAKS_JOB = 411
BREAKS_ENGINE = 412
PRIVATE = "words from a prompt"


def plant_faults():
    from logitd._engine.jobs.group import Group

    healthy = Group.queries

    def queries(self, *arguments):
        for query in healthy(self, *arguments):
            if query.path[0] == BREAKS_JOB:
                raise ValueError(PRIVATE)
            if query.path[0] == BREAKS_ENGINE:
                raise SystemExit(PRIVATE)  # No job's guard catches this.
            yield query

    Group.queries = queries


if __name__ == "__main__":
    from logitd._entrypoints.cli.main import main

    plant_faults()
    main()
