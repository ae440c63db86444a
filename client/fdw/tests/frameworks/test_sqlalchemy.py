"""SQLAlchemy's ORM, and a migration that Alembic finds by reflection."""

import os
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from sqlalchemy import orm
from sqlalchemy.dialects import postgresql

START = datetime(2025, 3, 1, tzinfo=UTC)
ENVIRONMENT = """
from alembic import context
given = context.config.attributes
with given["engine"].begin() as connection:
    context.configure(connection, target_metadata=given["metadata"], include_name=given["include"])
    context.run_migrations()
"""


class Base(orm.DeclarativeBase):
    pass


class Meter(Base):
    __tablename__ = "meters"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    installed = orm.mapped_column(sa.DateTime(timezone=True))


class Usage(Base):
    __tablename__ = "usage"
    meter = orm.mapped_column(sa.ForeignKey("meters.id"), primary_key=True)
    time = orm.mapped_column(sa.DateTime(timezone=True), primary_key=True)
    kwh = orm.mapped_column(sa.Integer)
    tariff = orm.mapped_column(sa.Enum("day", "night", name="tariff"))
    phases = orm.mapped_column(postgresql.ARRAY(sa.Integer))


def test_models_are_created_changed_and_migrated(tmp_path):
    engine = sa.create_engine(sa.make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg"))
    for _ in range(2):
        Base.metadata.create_all(engine)
    with orm.Session(engine) as session, session.begin():
        session.execute(sa.text("SELECT create_hypertable('usage', 'time', create_default_indexes => false)"))
        session.add(Meter(id=1))
        session.flush()
        hours = (START + timedelta(hours=hour) for hour in range(48))
        session.add_all(Usage(meter=1, time=at, kwh=at.hour, tariff="day", phases=[1, 2]) for at in hours)
    with orm.Session(engine) as session, session.begin():
        session.get(Usage, (1, START), with_for_update=True).kwh = 50
        session.delete(session.get(Usage, (1, START + timedelta(hours=47))))
        again = postgresql.insert(Usage).values(meter=1, time=START, kwh=7)
        session.execute(again.on_conflict_do_update("usage_pkey", set_={"kwh": Usage.kwh + again.excluded.kwh}))

    wanted = sa.MetaData()
    Meter.__table__.to_metadata(wanted)
    usage = sa.Table(
        "usage",
        wanted,
        sa.Column("meter", sa.ForeignKey("meters.id"), primary_key=True),
        sa.Column("time", sa.DateTime(timezone=True), primary_key=True),
        sa.Column("kwh", sa.Numeric(8, 2)),
        sa.Column("tariff", sa.Enum("day", "night", name="tariff"), index=True),
        sa.Column("billed", sa.Boolean, nullable=False, server_default="false"),
    )
    config = Config(tmp_path / "alembic.ini")
    command.init(config, str(tmp_path / "migrations"))
    (tmp_path / "migrations/env.py").write_text(ENVIRONMENT)
    config = Config(tmp_path / "alembic.ini")
    config.attributes.update(
        engine=engine, metadata=wanted, include=lambda name, kind, _: kind != "table" or name in wanted.tables
    )
    command.revision(config, autogenerate=True)
    command.upgrade(config, "head")
    command.check(config)

    day = sa.func.time_bucket(sa.text("'1 day'"), usage.c.time)
    with engine.connect() as connection:
        days = connection.execute(sa.select(day, sa.func.sum(usage.c.kwh)).where(~usage.c.billed).group_by(day))
        assert sorted(days) == [(START, 333), (START + timedelta(days=1), 253)]
