// Writes each event into an SQLite file exactly once, however slow the database is and whatever is killed.
//
// The service prepares first, and after that cannot refuse. Then the database commits the row together with
// the prepared transaction's id. That commit is the decision: recovery reads it, and makes the service agree.
#include <fcntl.h>
#include <sqlite3.h>
#include <sys/file.h>

#include <climits>

#include "common.h"

class Database {
 public:
  explicit Database(const std::string& path) {
    // A second recorder's recovery would roll back what this one is about to commit.
    if (flock(open((path + ".lock").c_str(), O_CREAT | O_RDWR, 0600), LOCK_EX | LOCK_NB) != 0) {
      fail("cannot lock " + path + ".lock; is another recorder running?");
    }
    if (sqlite3_open(path.c_str(), &connection) != SQLITE_OK) fail(sqlite3_errmsg(connection));
    sqlite3_busy_timeout(connection, INT_MAX);
    run("pragma synchronous = extra");  // the decision must survive a power cut
  }

  // Returns the first column of the first row. An error ends the program, and the next run recovers.
  std::string run(const char* sql, const char* parameter = nullptr) {
    sqlite3_stmt* statement;
    if (sqlite3_prepare_v2(connection, sql, -1, &statement, nullptr) != SQLITE_OK) fail(sqlite3_errmsg(connection));
    if (parameter) sqlite3_bind_text(statement, 1, parameter, -1, SQLITE_STATIC);
    const unsigned char* text = sqlite3_step(statement) == SQLITE_ROW ? sqlite3_column_text(statement, 0) : nullptr;
    std::string result = text ? reinterpret_cast<const char*>(text) : "";
    if (sqlite3_finalize(statement) != SQLITE_OK) fail(sqlite3_errmsg(connection));
    return result;
  }

  void rollback() {
    if (!sqlite3_get_autocommit(connection)) run("rollback");
  }

 private:
  [[noreturn]] static void fail(const std::string& message) {
    std::cerr << message << "\n";
    std::exit(1);
  }

  sqlite3* connection;
};

// The same proxy at every run. Rolling it back then ends whatever a killed run had left open.
static CosEventChannelAdmin::ProxyPullSupplier_ptr saved_proxy(Database& database, ES::EventChannel_ptr channel) {
  CORBA::ORB_var orb = the_orb();
  if (database.run("select proxy from recorder").empty()) {
    CosEventChannelAdmin::ProxyPullSupplier_var proxy = connect_consumer(channel);
    database.run("insert into recorder values (?, 'recorder-' || hex(randomblob(8)) || '-', '')",
                 CORBA::String_var(orb->object_to_string(proxy)));
  }
  CORBA::Object_var object = orb->string_to_object(database.run("select proxy from recorder").c_str());
  return CosEventChannelAdmin::ProxyPullSupplier::_unchecked_narrow(object);
}

int main(int argc, char** argv) {
  return run(argc, argv, 3, "HOST:PORT GROUP/CHANNEL FILE", [&](ES::Service_ptr service) {
    Database database(argv[3]);
    database.run("create table if not exists events (text)");
    database.run("create table if not exists recorder (proxy, xid_prefix, committed_xid)");
    ES::ChannelInfo_var info = service->describe(wide(argv[2]).c_str());
    ES::ChannelUtil_var util = util_of(info->channel);
    CosEventChannelAdmin::ProxyPullSupplier_var proxy = saved_proxy(database, info->channel);
    const std::string prefix = database.run("select xid_prefix from recorder");

    auto transaction = [&] {
      // Never used twice, so that a delayed call cannot end a later transaction.
      const std::string xid = prefix + database.run("select hex(randomblob(8))");
      wait_for_event(util, proxy);
      util->local_begin(proxy);
      CORBA::Any_var event = proxy->pull();
      const char* text;
      database.run("begin immediate");
      database.run("insert into events values (?)", (event.in() >>= text) ? text : "(not a string)");
      database.run("update recorder set committed_xid = ?", xid.c_str());
      util->local_prepare(proxy, xid.c_str());  // a timeout shows here, while the database can still roll back
      database.run("commit");                   // the clock has stopped, so this may take any time
      util->commit_prepared(xid.c_str());
    };
    auto recover = [&] {
      database.rollback();
      util->local_rollback(proxy);  // nothing more can be prepared now, so the list is complete
      const std::string committed = database.run("select committed_xid from recorder");
      ES::Xids_var xids = util->prepared_ids();
      for (CORBA::ULong i = 0; i < xids->length(); ++i) {
        const std::string xid = xids[i].in();
        if (xid == committed) {
          util->commit_prepared(xid.c_str());
        } else if (xid.rfind(prefix, 0) == 0) {
          util->rollback_prepared(xid.c_str());
        }
      }
    };
    persist(recover, [] {});
    for (;;) persist(transaction, recover);
  });
}
