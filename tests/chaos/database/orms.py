"""The app's one table, through each ORM. A process imports only the ORM that it uses."""

from contextlib import contextmanager


class ThroughDjango:
    def __init__(self, database, cache):
        import django
        from django.conf import settings
        from django.db import models, transaction

        from cachelayer.db.django import track

        options = database.settings
        if database.vendor == "sqlite":
            options["OPTIONS"]["timeout"] = 60
        settings.configure(DATABASES={"default": options})
        django.setup()

        class Account(models.Model):
            id = models.IntegerField(primary_key=True)
            team = models.IntegerField()
            version = models.BigIntegerField()

            class Meta:
                app_label, db_table = "chaos", "account"

        self._accounts, self._vendor, self.transaction = Account.objects, database.vendor, transaction.atomic
        track(cache)

    def versions(self, **equal):
        return dict(self._accounts.filter(**equal).values_list("id", "version"))

    def write(self, key, version):
        return self._accounts.filter(id=key, version__lt=version).update(version=version)

    @contextmanager
    def snapshot(self):
        from django.db import connection

        with self.transaction(), connection.cursor() as cursor:
            if self._vendor == "postgresql":
                cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield


class ThroughSQLAlchemy:
    def __init__(self, database, cache):
        import sqlalchemy as sa
        from sqlalchemy import orm

        from cachelayer.db.sqlalchemy import track

        class Account(orm.declarative_base()):
            __tablename__ = "account"
            id = sa.Column(sa.Integer, primary_key=True)
            team = sa.Column(sa.Integer)
            version = sa.Column(sa.BigInteger)

        self._is_sqlite = database.vendor == "sqlite"
        engine = sa.create_engine(database.url, connect_args={"timeout": 60} if self._is_sqlite else {})
        if self._is_sqlite:
            sa.event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous = OFF"))
        self._sa, self._model, self._session = sa, Account, orm.scoped_session(orm.sessionmaker(engine))
        track(cache, engine)

    @contextmanager
    def transaction(self):
        """Inside another, it is a part of that one."""
        if self._session().in_transaction():
            yield
        else:
            with self._session.begin():
                yield

    def versions(self, **equal):
        with self.transaction():
            return dict(self._session.query(self._model.id, self._model.version).filter_by(**equal).all())

    def write(self, key, version):
        with self.transaction():
            older = self._session.query(self._model).filter_by(id=key).filter(self._model.version < version)
            return older.update({"version": version}, synchronize_session=False)

    @contextmanager
    def snapshot(self):
        with self.transaction():
            begin = "BEGIN" if self._is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
            self._session.execute(self._sa.text(begin))
            yield
