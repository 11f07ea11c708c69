"""The `logitd` command with two planted faults, each set off by a prompt of one token."""

BREAKS_JOB = 411
BREAKS_ENGINE = 412
PRIVATE = "words from a prompt"


def plant_faults():
    from logitd._jobs.group import Group

    healthy = Group.wants

    def wants(self, *arguments):
        for want in healthy(self, *arguments):
            if want.path[0] == BREAKS_JOB:
                raise ValueError(PRIVATE)
            if want.path[0] == BREAKS_ENGINE:
                raise SystemExit(PRIVATE)  # No job's guard catches this.
            yield want

    Group.wants = wants


if __name__ == "__main__":
    from logitd._cli.main import main

    plant_faults()
    main()
